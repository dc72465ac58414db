//! Postfix's log, line by line.
//!
//! Postfix logs a `Message-ID` while a mail is still coming in, so also for one that is then cut off. Only later lines
//! under the same queue id show that it has the mail.

use std::collections::{BTreeSet, HashMap};

use chrono::{DateTime, Datelike, Local, NaiveDateTime, TimeDelta, Utc};

use super::{Delivery, Reference, Status, blames_address};

/// Our mails that are in Postfix's queue, by host and queue id.
#[derive(Default)]
pub struct Postfix(HashMap<String, Queued>);

struct Queued {
    about: Reference,
    is_accepted: bool,
    deferred: BTreeSet<String>,
}

/// `TIME HOST postfix/DAEMON[PID]: QUEUE_ID: TEXT`, or just the last two, as `journalctl -o cat` prints it.
struct Line<'a> {
    time: &'a str,
    id: String,
    text: &'a str,
}

impl<'a> Line<'a> {
    fn read(line: &'a str) -> Option<Self> {
        let (first, rest) = line.trim_start_matches('\u{feff}').trim().split_once(": ")?;
        if !first.contains([' ', '/']) {
            return Some(Self { time: "", id: first.into(), text: rest });
        }
        let mut words = first.rsplitn(3, ' ');
        words.next().filter(|program| program.contains('/'))?;
        let (host, time) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
        let (id, text) = rest.split_once(": ")?;
        Some(Self { time, id: format!("{host} {id}"), text })
    }
}

impl Postfix {
    /// What a line reports. Lines must come in their order.
    pub fn read(&mut self, line: &str) -> Vec<Delivery> {
        let Some(Line { time, id, text }) = Line::read(line) else { return Vec::new() };
        // Postfix uses a queue id again, also that of a mail which it never finished.
        if text.starts_with("message-id=") || text.starts_with("client=") || text == "removed" {
            match text.strip_prefix("message-id=").and_then(Reference::in_message_id) {
                Some(about) => self.0.insert(id, Queued { about, is_accepted: false, deferred: BTreeSet::new() }),
                None => self.0.remove(&id),
            };
            return Vec::new();
        }
        let deliveries = self.0.get_mut(&id).and_then(|mail| mail.read(text)).unwrap_or_default();
        deliveries.into_iter().map(|delivery| Delivery { at: read_time(time, Local::now()), ..delivery }).collect()
    }
}

impl Queued {
    fn read(&mut self, text: &str) -> Option<Vec<Delivery>> {
        let report = |status, recipient, detail: Option<&str>| Delivery {
            recipient,
            detail: detail.map(String::from),
            ..Delivery::new(self.about, status)
        };
        if text.starts_with("from=<") && text.ends_with("(queue active)") {
            // It becomes active again for each new try.
            return (!std::mem::replace(&mut self.is_accepted, true))
                .then(|| vec![report(Status::Accepted, None, None)]);
        }
        if text.starts_with("from=<") && text.ends_with("expired, returned to sender") {
            let give_up = |recipient| report(Status::Bounced, Some(recipient), Some("expired in Postfix's queue"));
            return Some(std::mem::take(&mut self.deferred).into_iter().map(give_up).collect());
        }

        let (addresses, rest) = text.strip_prefix("to=<")?.split_once(">, relay=")?;
        // After an alias, the address that we gave stands second.
        let recipient = addresses.rsplit(">, orig_to=<").next()?.to_owned();
        let (code, rest) = rest.split_once(", dsn=")?.1.split_once(", status=")?;
        let (status, words) = rest.split_once(" (")?;
        let words = words.strip_suffix(')').unwrap_or(words);
        let status = match status {
            "sent" => Status::Delivered,
            "deferred" => Status::Deferred,
            "bounced" => Status::Bounced,
            _ => return None,
        };
        let is_news = match status {
            Status::Deferred => self.deferred.insert(recipient.clone()),
            _ => {
                self.deferred.remove(&recipient);
                true
            }
        };
        let delivery = report(status, Some(recipient), Some(&format!("{code} {words}")));
        is_news.then(|| vec![Delivery { hard: blames_address(code, words), ..delivery }])
    }
}

/// ISO 8601, or syslog's old form, which has neither a zone nor a year.
fn read_time(text: &str, now: DateTime<Local>) -> Option<DateTime<Utc>> {
    text.parse().ok().or_else(|| {
        let in_year = |year| NaiveDateTime::parse_from_str(&format!("{year} {text}"), "%Y %b %e %T%.f").ok();
        let times = [now.year(), now.year() - 1].into_iter().filter_map(in_year);
        let mut times = times.filter_map(|time| time.and_local_timezone(Local).earliest());
        times.find(|time| *time <= now + TimeDelta::days(1)).map(Into::into)
    })
}

#[cfg(test)]
mod tests {
    use chrono::TimeZone;

    use super::*;

    const KEY: &str = "4908b0be-a592-8478-94be-01268e3291bd";

    fn read(prefix: &str, lines: &[&str]) -> Vec<String> {
        let mut postfix = Postfix::default();
        let deliveries = lines.iter().flat_map(|line| postfix.read(&format!("{prefix}{line}").replace("KEY", KEY)));
        let brief = |it: Delivery| format!("{} {} {}", it.status, it.recipient.unwrap_or("*".into()), it.hard);
        deliveries.map(brief).collect()
    }

    #[test]
    fn a_mails_life_is_read_under_any_prefix() {
        let life = [
            "4X: client=localhost[127.0.0.1]",
            "4X: message-id=<KEY@acme.example>",
            "4X: from=<a@acme.example>, size=300, nrcpt=3 (queue active)\r\n",
            "4X: to=<x@b.example>, orig_to=<ana@b.example>, relay=b[192.0.2.1]:25, delay=1, dsn=2.0.0, status=sent (250 Ok)",
            "4X: to=<bo@b.example>, relay=b, delay=1, dsn=5.1.1, status=bounced (said: 550, dsn=2.0.0, status=sent (x))",
            "4X: to=<cy@c.example>, relay=none, delay=1, dsn=4.4.1, status=deferred (connect to c: timed out)",
            "4X: from=<a@acme.example>, size=300, nrcpt=3 (queue active)",
            "4X: to=<cy@c.example>, relay=none, delay=9, dsn=4.4.1, status=deferred (connect to c: timed out)",
            "4X: from=<a@acme.example>, status=expired, returned to sender",
            "4X: removed",
            "4X: from=<b@acme.example>, size=1, nrcpt=1 (queue active)",
        ];
        for prefix in [
            "Jan  2 13:00:00 mx postfix/smtp[7]: ",
            "2027-01-02T13:00:00.123456+00:00 mx postfix-out/submission/smtp[7]: ",
            "mx-1  | Jan 02 13:00:00 mx postfix/smtp[7]: ",
            "postfix/smtp[7]: ",
            "",
        ] {
            let expected = [
                "accepted * false",
                "delivered ana@b.example false",
                "bounced bo@b.example true",
                "deferred cy@c.example false",
                "bounced cy@c.example false",
            ];
            assert_eq!(read(prefix, &life), expected, "{prefix}");
        }
        assert_eq!(read("Jan  2 13:00:00 mx sshd[7]: ", &life), [""; 0]);
    }

    #[test]
    fn a_mail_that_was_cut_off_is_not_proven_by_the_next_under_its_queue_id() {
        let (cut_off, active) = ("4X: message-id=<KEY@acme.example>", "4X: from=<>, size=1, nrcpt=1 (queue active)");
        for next in ["4X: message-id=<other@acme.example>", "4X: message-id=<>", "4X: client=other[192.0.2.1]"] {
            assert_eq!(read("", &[cut_off, next, active]), [""; 0]);
        }
        let hosts = [format!("mx1 postfix/cleanup[1]: {cut_off}"), format!("mx2 postfix/qmgr[1]: {active}")];
        assert_eq!(read("Jan  2 13:00:00 ", &hosts.each_ref().map(String::as_str)), [""; 0]);
    }

    #[test]
    fn a_time_without_a_year_is_not_in_the_future() {
        let local = |year, month, day| Local.with_ymd_and_hms(year, month, day, 12, 0, 0).unwrap();
        assert_eq!(read_time("Dec 31 12:00:00", local(2027, 1, 2)).unwrap(), local(2026, 12, 31));
        assert_eq!(read_time("Jan  1 12:00:00", local(2027, 1, 2)).unwrap(), local(2027, 1, 1));
        assert_eq!(read_time("2027-01-02T14:00:00+0100", local(2027, 1, 2)).unwrap().timestamp(), 1_798_894_800);
    }
}
