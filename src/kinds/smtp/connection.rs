//! The commands of a mail transaction, written all at once where the server allows it (RFC 2920).

use std::fmt::Display;
use std::iter;

use futures_util::FutureExt;
use lettre::transport::smtp::client::AsyncSmtpConnection;
use lettre::transport::smtp::response::Response;

use super::reply::SmtpError;
use super::wire::Cork;
use crate::kinds::Parcel;

const DATA: &str = "DATA\r\n";

/// A connection past its greeting, TLS and login.
pub struct Connection {
    pub smtp: AsyncSmtpConnection,
    pub cork: Cork,
    pub offer: Offer,
}

/// The extensions in a server's reply to `EHLO`.
#[derive(Default)]
pub struct Offer {
    pipelining: bool,
    utf8: bool,
    bytes_max: Option<usize>,
}

impl Offer {
    pub fn read(ehlo: &Response) -> Self {
        let mut offer = Self::default();
        for line in ehlo.message().skip(1) {
            match line.to_ascii_uppercase().split_whitespace().collect::<Vec<_>>()[..] {
                ["PIPELINING"] => offer.pipelining = true,
                ["SMTPUTF8"] => offer.utf8 = true,
                ["SIZE", bytes] => offer.bytes_max = bytes.parse().ok().filter(|bytes| *bytes > 0),
                _ => {}
            }
        }
        offer
    }

    /// Says why the server cannot take a mail, if it has told us so already.
    pub fn admits(&self, parcel: &Parcel) -> Result<(), String> {
        let bytes = parcel.payload.len();
        if let Some(max) = self.bytes_max.filter(|max| bytes > *max) {
            return Err(format!("the mail has {bytes} bytes, and the server's size limit is {max}"));
        }
        if !self.utf8 && needs_utf8(parcel) {
            return Err("an address is not ASCII before its @, and the server does not offer SMTPUTF8".into());
        }
        Ok(())
    }
}

impl Connection {
    /// Begins a transaction. [`Self::rcpt`] must follow for each recipient in turn, and then [`Self::data`] or [`Self::reset`].
    pub async fn mail(&mut self, parcel: &Parcel) -> Result<(), SmtpError> {
        let options = if needs_utf8(parcel) { " SMTPUTF8 BODY=8BITMIME" } else { "" };
        let mail = format!("MAIL FROM:<{}>{options}\r\n", parcel.from);
        if self.offer.pipelining {
            let commands = iter::once(mail.clone()).chain(parcel.recipients.iter().map(|address| rcpt(address)));
            // Polled once, a command is written and then waits for its reply, so it can end only by failing.
            let write = |command| self.smtp.command(command).now_or_never().is_none();
            if !self.cork.hold(|| commands.chain([DATA.into()]).all(write)) {
                return Err(SmtpError::Lost("the server spoke out of turn".into()));
            }
        }
        expect(2, self.step(|| mail).await?).map(drop)
    }

    pub async fn rcpt(&mut self, address: &str) -> Result<(), SmtpError> {
        expect(2, self.step(|| rcpt(address)).await?).map(drop)
    }

    pub async fn data(&mut self) -> Result<(), SmtpError> {
        expect(3, self.step(|| DATA).await?).map(drop)
    }

    /// Ends a transaction that has no recipient, and says whether the connection can be used again.
    pub async fn reset(&mut self) -> bool {
        // A `DATA` that went ahead may get its 354 all the same. `RSET` would then be the mail's first line.
        if self.offer.pipelining && !self.data().await.is_err_and(|failure| failure.is_answer()) {
            return false;
        }
        self.smtp.command("RSET\r\n").await.is_ok_and(|reply| reply.has_code(250))
    }

    /// Writes the mail and the final dot, and gives the server's words of acceptance.
    pub async fn body(&mut self, blocks: impl Iterator<Item = &[u8]>) -> Result<String, SmtpError> {
        let reply = expect(2, self.smtp.message_iter(blocks).await?)?;
        Ok(format!("{} {}", reply.code(), reply.first_line().unwrap_or_default()))
    }

    pub async fn quit(mut self) {
        self.smtp.abort().await;
    }

    /// Reads the reply to a command, first writing it unless [`Self::mail`] already has.
    async fn step<C: Display>(&mut self, command: impl FnOnce() -> C) -> Result<Response, SmtpError> {
        Ok(if self.offer.pipelining { self.smtp.read_response().await? } else { self.smtp.command(command()).await? })
    }
}

fn rcpt(address: &str) -> String {
    format!("RCPT TO:<{address}>\r\n")
}

fn needs_utf8(parcel: &Parcel) -> bool {
    !(parcel.payload.is_ascii() && parcel.recipients.iter().all(|address| address.is_ascii()))
}

/// lettre passes any 2xx or 3xx, but one of the wrong class is the reply to some other command.
fn expect(class: u16, reply: Response) -> Result<Response, SmtpError> {
    match u16::from(reply.code()) {
        code if code / 100 == class => Ok(reply),
        code => Err(SmtpError::Lost(format!("unexpected reply {code}"))),
    }
}
