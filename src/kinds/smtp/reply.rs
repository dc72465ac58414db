//! What a server's "no" means for a mail.
//!
//! Servers repeat addresses and even content, which anybody with a sign-up form can choose. So a reply is read by its
//! codes, by how it begins, and by phrases that no address in the envelope can hold.

use std::error::Error;
use std::{fmt, io};

use lettre::transport::smtp::response::Response;

use crate::effect::Outcome;

/// How Gmail and Microsoft 365 begin a reply that reports the sender's quota as a permanent error.
const QUOTA: &[&str] = &[
    "5.4.5 ",
    "5.1.90 ",
    "5.7.232 ",
    "5.7.233 ",
    "5.2.0 storedrv.submission.exception:submissionquotaexceeded",
    "5.2.2 storedrv.submission.exception:quotaexceeded",
    "5.2.2 mailbox full; storedrv.submission.exception:quotaexceeded",
];
/// The enhanced codes that blame a recipient's address or mailbox (RFC 3463, RFC 7505).
const BAD_RECIPIENT: &[&str] = &["5.1.1 ", "5.1.2 ", "5.1.3 ", "5.1.4 ", "5.1.6 ", "5.1.10 ", "5.2.1 ", "5.2.2 "];
/// The same in words, from servers that give no enhanced code.
const UNKNOWN_USER: &[&str] = &["user unknown", "unknown user", "no such user", "unrouteable address"];
/// The words of Postfix, Sendmail, Exim and Exchange.
const NO_RELAYING: &[&str] = &["relay access denied", "relaying denied", "relay not permitted", "unable to relay"];

/// Anything but the reply that lets the dialogue go on.
#[derive(Debug)]
pub enum SmtpError {
    /// A reply of 4xx or 5xx.
    Negative { code: u16, text: String },
    /// The connection broke, or the server made no sense.
    Lost(String),
}

/// What the server was answering.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Mail,
    Rcpt,
    Data,
    Content,
}

/// What a message has chosen of its envelope.
#[derive(Clone, Copy, Debug)]
pub struct Envelope {
    /// Whether its sender is the destination's.
    pub is_from_usual: bool,
    /// Whether an address holds a space, as a quoted one may.
    pub has_phrases: bool,
}

/// The outcome of a failure after which the mail is certainly not on its way.
pub fn meaning(step: Step, envelope: Envelope, failure: &SmtpError) -> fn(String) -> Outcome {
    let SmtpError::Negative { code: code @ 500.., text } = failure else { return Outcome::Retry };
    let text = text.to_lowercase() + " ";
    let begins = |starts: &[&str]| starts.iter().any(|start| text.starts_with(start));
    let says = |phrases: &[&str]| !envelope.has_phrases && phrases.iter().any(|phrase| text.contains(phrase));
    match (step, *code) {
        // It asks for a login or for TLS.
        (_, 530) => Outcome::Broken,
        // A server that gives no enhanced code may begin with the address.
        _ if begins(QUOTA) && !envelope.has_phrases => Outcome::Broken,

        (Step::Mail, 552) => Outcome::Undeliverable,
        (Step::Mail, _) if envelope.is_from_usual => Outcome::Broken,

        (Step::Rcpt, _) if begins(BAD_RECIPIENT) => Outcome::Undeliverable,
        // Too many recipients, as RFC 821 put it: the rest go in the next attempt.
        (Step::Rcpt, 552) if begins(&["5.5.3 "]) || says(&["too many"]) => Outcome::Retry,
        // Postfix keeps these until the first recipient.
        (Step::Rcpt, _) if says(&["client host rejected"]) => Outcome::Broken,
        (Step::Rcpt, _) if says(&["sender address rejected"]) && envelope.is_from_usual => Outcome::Broken,
        // The server's set-up is at fault, but it may well take mail for other domains.
        (Step::Rcpt, _) if says(NO_RELAYING) => Outcome::Retry,
        (Step::Rcpt, _) if says(UNKNOWN_USER) => Outcome::Undeliverable,

        (Step::Data | Step::Content, _) if begins(&["5.3.4 ", "5.2.3 ", "5.6."]) => Outcome::Undeliverable,
        _ => Outcome::Refused,
    }
}

impl Step {
    pub fn name(self) -> &'static str {
        match self {
            Self::Mail => "MAIL FROM",
            Self::Rcpt => "RCPT TO",
            Self::Data => "DATA",
            Self::Content => "the mail's content",
        }
    }
}

impl SmtpError {
    pub fn negative(reply: &Response) -> Self {
        // Each line repeats the enhanced code.
        let enhanced = reply.first_word().filter(|word| is_enhanced(word)).unwrap_or_default();
        let mut lines = reply.message();
        let first = lines.next().unwrap_or_default().to_owned();
        let text = lines.fold(first, |text, line| text + " " + line.strip_prefix(enhanced).unwrap_or(line).trim());
        Self::Negative { code: reply.code().into(), text }
    }

    pub fn is_negative(&self) -> bool {
        matches!(self, Self::Negative { .. })
    }

    /// Whether the server is still listening: with 421 it hangs up.
    pub fn is_answer(&self) -> bool {
        matches!(self, Self::Negative { code, .. } if *code != 421)
    }

    /// Keeps only the codes, for a reply that may repeat the credentials.
    pub fn without_text(self) -> Self {
        match self {
            Self::Negative { code, text } => Self::Negative {
                code,
                text: text.split(' ').next().filter(|word| is_enhanced(word)).unwrap_or_default().into(),
            },
            Self::Lost(_) => Self::Lost("no valid reply".into()),
        }
    }
}

fn is_enhanced(word: &str) -> bool {
    word.split('.').map(|number| number.parse::<u8>().is_ok()).eq([true; 3])
}

impl From<io::Error> for SmtpError {
    fn from(error: io::Error) -> Self {
        Self::Lost(error.to_string())
    }
}

impl fmt::Display for SmtpError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Negative { code, text } => formatter.write_str(format!("{code} {text}").trim_end()),
            Self::Lost(cause) => formatter.write_str(cause),
        }
    }
}

impl Error for SmtpError {}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const USUAL: Envelope = Envelope { is_from_usual: true, has_phrases: false };

    #[test]
    fn a_reply_is_read_for_what_it_means() {
        use Step::*;
        let (chosen, quoted) = (Envelope { is_from_usual: false, ..USUAL }, Envelope { has_phrases: true, ..USUAL });
        let [retry, refused, undeliverable, broken]: [fn(String) -> Outcome; 4] =
            [Outcome::Retry, Outcome::Refused, Outcome::Undeliverable, Outcome::Broken];
        for (step, envelope, code, text, expected) in [
            (Mail, USUAL, 451, "4.3.0 later", retry),
            (Mail, USUAL, 550, "5.7.1 sender denied", broken),
            (Mail, USUAL, 552, "5.3.4 too big", undeliverable),
            (Mail, chosen, 550, "5.7.1 sender denied", refused),
            (Mail, chosen, 530, "5.7.0 log in first", broken),
            (Rcpt, USUAL, 550, "5.1.1", undeliverable),
            (Rcpt, USUAL, 550, "No such user here", undeliverable),
            (Rcpt, USUAL, 552, "5.2.2 mailbox over quota", undeliverable),
            (Rcpt, USUAL, 552, "Too many recipients", retry),
            (Rcpt, USUAL, 452, "4.5.3 too many recipients", retry),
            (Rcpt, USUAL, 554, "5.7.1 <a@example.com>: Relay access denied", retry),
            (Rcpt, USUAL, 554, "5.7.1 <a@example.com>: Recipient address rejected: Access denied", refused),
            (Rcpt, USUAL, 554, "5.7.1 <unknown[192.0.2.1]>: Client host rejected: Access denied", broken),
            (Rcpt, USUAL, 553, "5.7.1 <a@acme.example>: Sender address rejected: not owned by user", broken),
            (Rcpt, chosen, 553, "5.7.1 <b@acme.example>: Sender address rejected", refused),
            (Data, USUAL, 550, "5.4.5 Daily user sending limit exceeded", broken),
            (Content, USUAL, 454, "Throttling failure: Daily message quota exceeded", retry),
            (Content, USUAL, 554, "5.2.0 STOREDRV.Submission.Exception:SubmissionQuotaExceededException", broken),
            (Content, USUAL, 554, "5.2.2 mailbox full; STOREDRV.Submission.Exception:QuotaExceededException", broken),
            (Content, USUAL, 554, "5.2.0 STOREDRV.Submission.Exception:SendAsDeniedException", refused),
            // What a user wrote decides nothing.
            (Rcpt, quoted, 550, "5.7.1 <Client host rejected@example.com>: no", refused),
            (Rcpt, quoted, 550, "5.4.5 x@example.com: no", refused),
            (Rcpt, USUAL, 550, "5.7.1 <SubmissionQuotaExceeded@example.com>: no", refused),
            (Content, USUAL, 550, "5.7.1 Subject: Client host rejected, SubmissionQuotaExceeded", refused),
        ] {
            let found = meaning(step, envelope, &SmtpError::Negative { code, text: text.into() });
            assert_eq!(found(text.into()), expected(text.into()));
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_wording_makes_a_temporary_reply_final(code in 400..500u16, text in r"(5\.4\.5 |too many|\PC){0,9}") {
            for step in [Step::Mail, Step::Rcpt, Step::Data, Step::Content] {
                let outcome = meaning(step, USUAL, &SmtpError::Negative { code, text: text.clone() });
                prop_assert_eq!(outcome(String::new()), Outcome::Retry(String::new()));
            }
        }

        #[test]
        fn only_codes_are_kept_of_any_reply_to_a_login(code in 400..600u16, text in r"(5\.7\.8| |\PC|\r\n){0,200}") {
            let kept = SmtpError::Negative { code, text }.without_text().to_string();
            prop_assert!(kept.bytes().all(|byte| b"0123456789.+ ".contains(&byte)), "{}", kept);
        }
    }
}
