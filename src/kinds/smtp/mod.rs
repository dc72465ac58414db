//! Mail through an SMTP relay. The dialogue runs as far as the `354` before the claim, and only the body after it.

mod connection;
mod reply;
mod server;
mod wire;

use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;

use super::mail::{Mail, Senders, mime};
use super::net::Net;
use super::pool::Pool;
use super::{Family, Kind, Message, Parcel, Prepared, Ready, Rendered, Sender};
use crate::config::Settings;
use crate::effect::{Outcome, Receipt};
use connection::Connection;
use reply::{SmtpError, Step};
use server::Server;

/// RFC 5321 gives a server ten minutes to answer the final dot. A shorter wait would make doubt of mere slowness.
pub const KIND: Kind = Kind { name: "smtp", family: Family::Mail, defaults: &[("timeout", "10m")], open };

/// Under the ten seconds that an overloaded Postfix allows.
const IDLE: Duration = Duration::from_secs(5);
/// lettre copies what it is given, so a large body goes in blocks.
const BLOCK_BYTES: usize = 64 << 10;

struct Smtp {
    server: Server,
    senders: Senders,
    pool: Pool<Connection>,
}

fn open(settings: &mut Settings, net: &Net) -> Result<Box<dyn Sender>> {
    let senders = Senders::take(settings)?;
    let server = Server::take(settings, net, senders.usual().email.domain())?;
    Ok(Box::new(Smtp { server, senders, pool: Pool::new(IDLE) }))
}

#[async_trait]
impl Sender for Smtp {
    fn render(&self, message: &Message) -> Result<Rendered, String> {
        let mail = Mail::read(&message.json, &self.senders)?;
        Ok(Rendered::Recipients {
            from: mail.from.email.to_string(),
            addresses: mail.recipients().map(|mailbox| mailbox.email.to_string()).collect(),
            payload: mime::write(&mail, message).into(),
        })
    }

    async fn prepare<'a>(&'a self, parcel: &'a Parcel) -> Prepared<'a> {
        match self.begin(parcel).await {
            Ok(connection) => self.address(connection, parcel).await,
            Err(outcome) => Prepared::Stopped(outcome),
        }
    }

    async fn check(&self) -> Result<(), String> {
        self.server.connect().await?.quit().await;
        Ok(())
    }
}

impl Smtp {
    /// Finds a connection on which the server accepts `MAIL`.
    async fn begin(&self, parcel: &Parcel) -> Result<Connection, Outcome> {
        // An old connection may have been closed, or have carried all the mails that the server allows it.
        if let Some(mut connection) = self.pool.take() {
            if let Err(why) = connection.offer.admits(parcel) {
                self.pool.put(connection);
                return Err(Outcome::Refused(why));
            }
            if connection.mail(parcel).await.is_ok() {
                return Ok(connection);
            }
        }
        // Boxed, so that the usual way through does not carry room for a TLS handshake.
        let mut connection = Box::pin(self.server.connect()).await.map_err(Outcome::Broken)?;
        connection.offer.admits(parcel).map_err(Outcome::Refused)?;
        let step = Step::Mail { is_usual: self.is_from_usual(parcel) };
        connection.mail(parcel).await.map_err(|error| self.outcome(step, &error))?;
        Ok(connection)
    }

    /// Goes through `RCPT` and `DATA`. A recipient's own answer stands whatever happens next.
    async fn address<'a>(&'a self, mut connection: Connection, parcel: &'a Parcel) -> Prepared<'a> {
        let (everyone, mut declined) = (parcel.recipients.len(), Vec::new());
        let rcpt = Step::Rcpt { is_usual: self.is_from_usual(parcel) };
        let stopped = 'dialogue: {
            for (place, address) in parcel.recipients.iter().enumerate() {
                match connection.rcpt(address).await {
                    Ok(()) => {}
                    Err(error) if error.is_answer() => declined.push((place, self.outcome(rcpt, &error))),
                    Err(error) => break 'dialogue self.outcome(rcpt, &error),
                }
            }
            if declined.len() == everyone {
                if connection.reset().await {
                    self.pool.put(connection);
                }
                return Prepared::Partly { declined, ready: None };
            }
            if let Err(error) = connection.data().await {
                break 'dialogue self.outcome(Step::Data, &error);
            }
            let ready = Box::new(Body { smtp: self, connection, payload: &parcel.payload });
            return match declined.is_empty() {
                true => Prepared::Ready(ready),
                false => Prepared::Partly { declined, ready: Some(ready) },
            };
        };
        if declined.is_empty() {
            return Prepared::Stopped(stopped);
        }
        let others: Vec<_> = (0..everyone).filter(|place| declined.iter().all(|(other, _)| other != place)).collect();
        declined.extend(others.into_iter().map(|place| (place, stopped.clone())));
        Prepared::Partly { declined, ready: None }
    }

    fn is_from_usual(&self, parcel: &Parcel) -> bool {
        parcel.from.eq_ignore_ascii_case(self.senders.usual().email.as_ref())
    }

    fn outcome(&self, step: Step, failure: &SmtpError) -> Outcome {
        reply::meaning(step, failure)(format!("{} (at {})", self.server.quote(failure.to_string()), step.name()))
    }
}

/// A connection that has had its `354`. Dropping it closes it without the final dot, which cancels the mail.
struct Body<'a> {
    smtp: &'a Smtp,
    connection: Connection,
    payload: &'a [u8],
}

#[async_trait]
impl Ready for Body<'_> {
    async fn send(mut self: Box<Self>) -> Outcome {
        let mut blocks = self.payload.chunks(BLOCK_BYTES);
        let answer = self.connection.body(blocks.by_ref()).await;
        match answer {
            Ok(text) => {
                self.smtp.pool.put(self.connection);
                Outcome::Sent(Receipt::from_iter([("reply", self.smtp.server.quote(text))]))
            }
            // With blocks left over, the final dot cannot have been written.
            Err(error) if error.is_negative() || blocks.len() > 0 => self.smtp.outcome(Step::Body, &error),
            Err(error) => {
                Outcome::Unknown(self.smtp.server.quote(format!("no answer to the end of the mail: {error}")))
            }
        }
    }
}
