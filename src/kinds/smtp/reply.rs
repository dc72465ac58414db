//! What a server's "no" means for a mail.

use std::error::Error;
use std::fmt;

use lettre::transport::smtp;

use crate::effect::Outcome;

/// Enhanced codes and words with which Gmail and Microsoft 365 report the sender's quota as a permanent error.
const QUOTA_CODES: &[&str] = &["5.4.5", "5.1.90", "5.7.232", "5.7.233"];
const QUOTA_WORDS: &[&str] = &["SubmissionQuotaExceeded", "Submission.Exception:QuotaExceeded"];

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
    /// `is_usual` unless the message chose its own sender.
    Mail {
        is_usual: bool,
    },
    Rcpt {
        is_usual: bool,
    },
    Data,
    Body,
}

/// The outcome of a failure after which the mail is certainly not on its way.
pub fn meaning(step: Step, failure: &SmtpError) -> fn(String) -> Outcome {
    let SmtpError::Negative { code: code @ 500.., text } = failure else { return Outcome::Retry };
    let enhanced = text.split(' ').next().unwrap_or_default();
    let is_quota = QUOTA_CODES.contains(&enhanced) || QUOTA_WORDS.iter().any(|words| text.contains(words));
    match (step, *code) {
        _ if is_quota => Outcome::Broken,
        // It asks for a login or for TLS.
        (_, 530) => Outcome::Broken,
        // Too many recipients, as RFC 821 put it: the rest go in the next attempt.
        (Step::Rcpt { .. }, 552) if enhanced == "5.5.3" || text.to_lowercase().contains("too many") => Outcome::Retry,
        // One message's size or choice of sender must not hold up the others.
        (Step::Mail { is_usual: true }, code) if code != 552 => Outcome::Broken,
        // Postfix keeps these until the first recipient.
        (Step::Rcpt { .. }, _) if text.contains("Client host rejected") => Outcome::Broken,
        (Step::Rcpt { is_usual: true }, _) if text.contains("Sender address rejected") => Outcome::Broken,
        _ => Outcome::Refused,
    }
}

impl Step {
    pub fn name(self) -> &'static str {
        match self {
            Self::Mail { .. } => "MAIL FROM",
            Self::Rcpt { .. } => "RCPT TO",
            Self::Data => "DATA",
            Self::Body => "the mail's content",
        }
    }
}

impl SmtpError {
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
            Self::Negative { code, text } => {
                let is_enhanced = |word: &&str| word.split('.').map(|n| n.parse::<u8>().is_ok()).eq([true; 3]);
                Self::Negative { code, text: text.split(' ').next().filter(is_enhanced).unwrap_or_default().into() }
            }
            Self::Lost(_) => Self::Lost("no valid reply".into()),
        }
    }
}

impl From<smtp::Error> for SmtpError {
    fn from(error: smtp::Error) -> Self {
        let cause = error.source().map(ToString::to_string).unwrap_or_default();
        match error.status() {
            Some(code) => Self::Negative { code: code.into(), text: cause },
            None if cause == "incomplete response" => Self::Lost("the server closed the connection".into()),
            None => Self::Lost(error.to_string()),
        }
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

    #[test]
    fn a_reply_is_read_for_what_it_means() {
        let (usual, chosen) = (Step::Mail { is_usual: true }, Step::Mail { is_usual: false });
        let rcpt = Step::Rcpt { is_usual: true };
        let [retry, refused, broken]: [fn(String) -> Outcome; 3] = [Outcome::Retry, Outcome::Refused, Outcome::Broken];
        for (step, code, text, expected) in [
            (usual, 451, "4.3.0 later", retry),
            (usual, 550, "5.7.1 sender denied", broken),
            (usual, 552, "5.3.4 too big", refused),
            (chosen, 550, "5.7.1 sender denied", refused),
            (chosen, 530, "5.7.0 log in first", broken),
            (rcpt, 550, "5.1.1 no such user", refused),
            (rcpt, 552, "5.2.2 mailbox over quota", refused),
            (rcpt, 552, "Too many recipients", retry),
            (rcpt, 452, "4.5.3 too many recipients", retry),
            (rcpt, 554, "5.7.1 <unknown[192.0.2.1]>: Client host rejected: Access denied", broken),
            (rcpt, 553, "5.7.1 <a@acme.example>: Sender address rejected: not owned by user", broken),
            (Step::Rcpt { is_usual: false }, 553, "5.7.1 <b@acme.example>: Sender address rejected", refused),
            (Step::Data, 550, "5.4.5 Daily user sending limit exceeded", broken),
            (Step::Body, 454, "Throttling failure: Daily message quota exceeded", retry),
            (Step::Body, 554, "5.2.0 STOREDRV.Submission.Exception:SubmissionQuotaExceededException", broken),
            (Step::Body, 554, "5.2.2 mailbox full; STOREDRV.Submission.Exception:QuotaExceededException", broken),
            (Step::Body, 554, "5.2.0 STOREDRV.Submission.Exception:SendAsDeniedException", refused),
        ] {
            let found = meaning(step, &SmtpError::Negative { code, text: text.into() });
            assert_eq!(found(text.into()), expected(text.into()));
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_wording_makes_a_temporary_reply_final(code in 400..500u16, text in r"(5\.4\.5 |too many|\PC){0,9}") {
            for step in [Step::Mail { is_usual: true }, Step::Rcpt { is_usual: true }, Step::Data, Step::Body] {
                let outcome = meaning(step, &SmtpError::Negative { code, text: text.clone() });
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
