//! A provider as it is reached in real life: over TLS, and perhaps through an egress proxy.

use std::time::Instant;

use super::{Api, Fault, Meaning, Mock, Provider, Recovery};
use crate::rig::*;

pub type OverTls<A> = Remote<A, false>;
pub type Tunnelled<A> = Remote<A, true>;

pub struct Remote<A, const PROXIED: bool> {
    mock: Mock<A>,
    secure: Secure,
    proxy: Option<Tinyproxy>,
}

impl<A: Api, const PROXIED: bool> Provider for Remote<A, PROXIED> {
    type Error = Reply;
    const RECOVERY: Recovery = A::RECOVERY;
    const SECRET: &str = A::SECRET;

    async fn start() -> Self {
        let mock = Mock::start().await;
        let proxy = if PROXIED { Some(Tinyproxy::start().await) } else { None };
        Self { secure: Secure::before(&mock.receiver.url).await, mock, proxy }
    }

    fn destination(&self, name: &str) -> String {
        let settings = self.mock.destination(name).replace(&self.mock.receiver.url, &self.secure.url);
        let proxy = self.proxy.as_ref().map_or("none", |proxy| &proxy.url);
        format!("{settings}proxy = '{proxy}'\nca = '''{}'''\n", CERTIFICATES.ca)
    }

    fn message(text: &str) -> Value {
        A::message(text)
    }

    fn errors() -> Vec<(Meaning, Reply)> {
        Mock::<A>::errors()
    }

    fn script(&self, faults: Vec<Fault<Reply>>) {
        self.mock.script(faults);
    }

    fn delivered(&self) -> Vec<String> {
        assert!(
            self.proxy.iter().all(|proxy| proxy.process.log().contains("CONNECT 127.0.0.1:")),
            "the proxy was passed by"
        );
        self.mock.delivered()
    }

    fn sends(&self) -> Vec<Instant> {
        self.mock.sends()
    }
}
