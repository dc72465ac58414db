//! A managed database is not on loopback: sendonce with 5 ms of round trip to Postgres, and default settings.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::contestant::{Contestant, Entry, SENDONCE};
use crate::drain::replying;
use crate::measure::{Goal, Quiet, report};

const ONE_WAY: Duration = Duration::from_micros(2500);
const DEFAULT_CONCURRENCY: u32 = 16;

pub async fn distant() -> Result<()> {
    let _quiet = Quiet::begin().await?;
    let one_lane = Contestant::Sendonce { tenants: 1, lanes: Some(1) };
    for (what, contestant, count, goal) in [("a backlog", SENDONCE, 20_000, 2040.0), ("one lane", one_lane, 300, 42.0)]
    {
        let entry = far_from_postgres(contestant).await?;
        entry.load(count).await?;
        let (process, arrived) = (entry.work().await?, &entry.receiver.messages);
        arrived.reach(count / 10).await?;
        let (before, began) = (arrived.get(), Instant::now());
        arrived.reach(count).await?;
        report(what, (count - before) as f64 / began.elapsed().as_secs_f64(), "/s", Goal::AtLeast(goal), "");
        process.stop().await?;
        entry.install.remove().await?;
    }

    let entry = far_from_postgres(SENDONCE).await?;
    let process = entry.work().await?;
    tokio::time::sleep(Duration::from_secs(3)).await;
    entry.receiver.messages.reach(entry.produce("-T10 -R10").await?).await?;
    report("enqueue to arrival, median", entry.receiver.messages.ages_ms().median(), "ms", Goal::AtMost(25.0), "");
    process.stop().await?;
    entry.install.remove().await
}

async fn far_from_postgres(contestant: Contestant) -> Result<Entry> {
    let mut entry = contestant.enter(replying(""), DEFAULT_CONCURRENCY).await?;
    let (listener, postgres) = (TcpListener::bind("127.0.0.1:0")?, entry.install.port);
    entry.install.port_for_sendonce = listener.local_addr()?.port();
    // Threads, because Tokio's timers count in whole milliseconds.
    thread::spawn(move || -> io::Result<()> {
        loop {
            let (client, server) = (listener.accept()?.0, TcpStream::connect(("127.0.0.1", postgres))?);
            delay(client.try_clone()?, server.try_clone()?)?;
            delay(server, client)?;
        }
    });
    Ok(entry)
}

fn delay(mut from: TcpStream, mut to: TcpStream) -> io::Result<()> {
    to.set_nodelay(true)?;
    let (post, posted) = mpsc::channel();
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            post.send((Instant::now() + ONE_WAY, buffer[..length].to_vec())).ok();
        }
    });
    thread::spawn(move || {
        for (due, bytes) in posted {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            to.write_all(&bytes)?;
        }
        to.shutdown(Shutdown::Write)
    });
    Ok(())
}
