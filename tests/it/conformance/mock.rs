//! What the stand-ins for HTTP providers share: a server, an inbox, and faults on demand.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use super::{Fault, Meaning, Provider, Recovery};
use crate::rig::*;

/// One provider's API, as its specification has it.
pub trait Api: Default + Send + 'static {
    const RECOVERY: Recovery;
    const SECRET: &str;

    /// The kind and its credentials, as TOML.
    fn settings() -> String;
    fn message(text: &str) -> Value;
    /// The provider's own errors. `Mock` adds those of a proxy in front of it, unless `PROXY_ERRORS` is off.
    fn errors() -> Vec<(Meaning, Reply)>;
    const PROXY_ERRORS: bool = true;
    /// Whether a request offers a message, or changes one.
    fn is_send(request: &Request) -> bool;
    /// Answers any request, and refuses what the provider would.
    fn serve(&mut self, request: &Request, inbox: &mut Inbox) -> Reply;
}

/// The messages that a provider has accepted.
#[derive(Default)]
pub struct Inbox(pub Vec<Delivery>);

pub struct Delivery {
    /// What the recipient reads.
    pub text: String,
    /// The request that posted it.
    pub request: Request,
    /// The requests that edited it.
    pub edits: Vec<Request>,
    pub is_deleted: bool,
    key: Option<String>,
}

impl Inbox {
    /// Takes a message, and gives its number, from 1.
    pub fn accept(&mut self, request: &Request, text: String) -> usize {
        self.0.push(Delivery { text, request: request.clone(), edits: Vec::new(), is_deleted: false, key: None });
        self.0.len()
    }

    /// The same, but a key that was first seen within `window` gets the number that it got then.
    pub fn accept_once(&mut self, request: &Request, text: String, key: String, window: Duration) -> usize {
        let key = Some(key);
        let earlier = self.0.iter().position(|earlier| earlier.key == key && earlier.request.at.elapsed() < window);
        earlier.map(|place| place + 1).unwrap_or_else(|| {
            let number = self.accept(request, text);
            self.0[number - 1].key = key;
            number
        })
    }

    /// Replaces a message's text, and gives the old one, or nothing if the message is not there.
    pub fn edit(&mut self, number: usize, request: &Request, text: String) -> Option<String> {
        let delivery = self.find(number)?;
        delivery.edits.push(request.clone());
        Some(std::mem::replace(&mut delivery.text, text))
    }

    /// Removes a message, and says whether it was there.
    pub fn delete(&mut self, number: usize) -> bool {
        self.find(number).map(|delivery| delivery.is_deleted = true).is_some()
    }

    pub fn find(&mut self, number: usize) -> Option<&mut Delivery> {
        self.0.get_mut(number.checked_sub(1)?).filter(|delivery| !delivery.is_deleted)
    }
}

pub struct Mock<A> {
    pub receiver: Receiver,
    state: Arc<Mutex<State<A>>>,
}

#[derive(Default)]
pub struct State<A> {
    pub api: A,
    pub inbox: Inbox,
    faults: VecDeque<Fault<Reply>>,
}

impl<A> Mock<A> {
    pub fn state(&self) -> MutexGuard<'_, State<A>> {
        self.state.lock().unwrap()
    }

    /// The bodies of the accepted requests.
    pub fn bodies(&self) -> Vec<Value> {
        self.state().inbox.0.iter().map(|delivery| delivery.request.json()).collect()
    }
}

impl<A: Api> State<A> {
    fn reply_to(&mut self, request: &Request) -> Reply {
        let fault = if A::is_send(request) { self.faults.pop_front() } else { None };
        let mut serve = || self.api.serve(request, &mut self.inbox);
        match fault.unwrap_or(Fault::None) {
            Fault::None => serve(),
            Fault::Answer(reply) => reply,
            Fault::AcceptAndAnswer(reply) => (serve(), reply).1,
            Fault::Cut => Reply::hang_up(),
            Fault::AcceptAndCut => (serve(), Reply::hang_up()).1,
            Fault::AcceptAndStall => serve().held(),
        }
    }
}

impl<A: Api> Provider for Mock<A> {
    type Error = Reply;
    const RECOVERY: Recovery = A::RECOVERY;
    const SECRET: &str = A::SECRET;

    async fn start() -> Self {
        let mock = Self { receiver: Receiver::start().await, state: Arc::default() };
        let state = mock.state.clone();
        mock.receiver.answer(move |request| state.lock().unwrap().reply_to(request));
        mock
    }

    fn destination(&self, name: &str) -> String {
        let (url, settings) = (&self.receiver.url, A::settings());
        format!("[destinations.{name}]\nurl = '{url}'\nrate = 'none'\nrate_per_recipient = 'none'\n{settings}\n")
    }

    fn message(text: &str) -> Value {
        A::message(text)
    }

    fn errors() -> Vec<(Meaning, Reply)> {
        let page = |status| Reply::status(status).body(format!("<html>Sorry. You sent {}</html>", A::SECRET));
        let from_a_proxy = [
            (Meaning::Unknown, page(200)),
            (Meaning::Retry, page(308).header("location", "/elsewhere")),
            (Meaning::Retry, page(403)),
            (Meaning::Refused, page(413)),
            (Meaning::Wait, page(429).header("retry-after", "2")),
            (Meaning::Unknown, page(502)),
            (Meaning::Unknown, page(503)),
        ];
        A::errors().into_iter().chain(from_a_proxy.into_iter().filter(|_| A::PROXY_ERRORS)).collect()
    }

    fn script(&self, faults: Vec<Fault<Reply>>) {
        self.state().faults = faults.into();
    }

    fn delivered(&self) -> Vec<String> {
        self.state().inbox.0.iter().filter(|sent| !sent.is_deleted).map(|sent| sent.text.clone()).collect()
    }

    fn sends(&self) -> Vec<Instant> {
        self.receiver.requests().iter().filter(|request| A::is_send(request)).map(|request| request.at).collect()
    }
}

/// A reply in JSON.
pub fn answer(status: u16, body: Value) -> Reply {
    Reply::status(status).header("content-type", "application/json").body(body)
}
