//! Logs, on standard error.

use std::io::{IsTerminal, stderr};

use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Layer, Registry, fmt, reload};

use crate::config::Log;

type Lines = Box<dyn Layer<Registry> + Send + Sync>;

pub struct Logs(reload::Handle<Lines, Registry>);

impl Logs {
    pub fn start(log: &Log) -> Self {
        let (lines, handle) = reload::Layer::new(lines(log));
        tracing_subscriber::registry().with(lines).init();
        Self(handle)
    }

    pub fn change(&self, log: &Log) {
        self.0.reload(lines(log)).expect("the subscriber is global, so it is still there");
    }
}

fn lines(log: &Log) -> Lines {
    // Libraries stay silent: their errors reach us as values, and their own lines may quote a URL.
    let ours = Targets::new().with_target("sendonce", log.level);
    let lines = fmt::layer().with_writer(stderr).with_target(false);
    match log.json {
        true => lines.json().flatten_event(true).and_then(ours).boxed(),
        false => lines.with_ansi(stderr().is_terminal()).and_then(ours).boxed(),
    }
}
