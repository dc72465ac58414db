//! The servers that all tests share, and private ones for a test to stop.

use std::net::TcpListener;
use std::process::Stdio;
use std::sync::atomic::{AtomicU32, Ordering};

use tempfile::TempDir;

use super::Command;

const STACK: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/stack");

/// Where Postgres and RabbitMQ are.
#[derive(Clone, Debug)]
pub struct Servers {
    /// A superuser's URL.
    pub postgres: String,
    pub amqp: String,
    pub management: String,
}

impl Servers {
    pub fn shared() -> Self {
        Self::printed_in("")
    }

    /// The servers in `scripts/stack`'s output, else the shared ones.
    fn printed_in(exports: &str) -> Self {
        let url = |name: &str| {
            let printed = exports.lines().find_map(|line| line.strip_prefix(&format!("export {name}=")));
            (printed.map(String::from).or_else(|| std::env::var(name).ok())).unwrap_or_else(|| {
                panic!("{name} is not set: run the tests with scripts/test, which starts the servers")
            })
        };
        Self {
            postgres: url("STACK_POSTGRES_URL"),
            amqp: url("STACK_AMQP_URL"),
            management: url("STACK_MANAGEMENT_URL"),
        }
    }
}

/// A test's own `postgres` or `rabbitmq`. It keeps its address through restarts, and is killed when dropped.
pub struct Server {
    /// This server, and the shared one of the other kind: for `Rig::on`.
    pub servers: Servers,
    name: &'static str,
    folder: TempDir,
}

impl Server {
    pub async fn new(name: &'static str) -> Self {
        Self::with_files(name, &[]).await
    }

    /// The same, with these files in the server's own folder, such as RabbitMQ's `advanced.config`.
    pub async fn with_files(name: &'static str, files: &[(&str, &str)]) -> Self {
        let mut server = Self { servers: Servers::shared(), name, folder: TempDir::new().unwrap() };
        for (file, content) in files {
            let home = server.folder.path().join(name);
            std::fs::create_dir_all(&home).and_then(|()| std::fs::write(home.join(file), content)).unwrap();
        }
        server.servers = Servers::printed_in(&server.stack("start").await);
        server
    }

    /// A Postgres that starts from a copy of another's files: as its standby, or as if it were that server itself.
    pub async fn copy_of(url: &str, is_standby: bool) -> Self {
        let mut copy = Self { servers: Servers::shared(), name: "postgres", folder: TempDir::new().unwrap() };
        let backup = Command::new("pg_basebackup").args(["--checkpoint=fast", "--no-sync", "-d", url, "-D"]);
        backup.args([copy.folder.path().join("postgres")]).args(is_standby.then_some("-R")).output().await.ok();
        copy.servers = Servers::printed_in(&copy.stack("start").await);
        copy
    }

    /// Another node for this RabbitMQ's cluster. This one must stay up.
    pub async fn new_node(&self) -> Self {
        let mut node = Self { servers: Servers::shared(), name: self.name, folder: TempDir::new().unwrap() };
        let start = Command::new(STACK).args(["start", node.folder.path().to_str().unwrap(), node.name]);
        node.servers = Servers::printed_in(&run_stack(start.env("STACK_JOIN", self.folder.path())).await);
        node
    }

    pub async fn rabbitmqctl(&self, words: &str) -> String {
        Command::new(self.folder.path().join("bin/rabbitmqctl")).args(words.split_whitespace()).output().await.ok()
    }

    /// Runs `scripts/stack ACTION` on it: `start`, `stop`, `kill` or `wipe`.
    pub async fn stack(&self, action: &str) -> String {
        run_stack(Command::new(STACK).args([action, self.folder.path().to_str().unwrap(), self.name])).await
    }
}

/// The script has deadlines of its own, long enough for RabbitMQ to start on a busy machine.
async fn run_stack(command: Command) -> String {
    let mut script = command.spawn();
    while script.is_running() {
        tokio::time::sleep(std::time::Duration::from_millis(20)).await;
    }
    script.exit().await.ok()
}

impl Drop for Server {
    fn drop(&mut self) {
        let mut stack = std::process::Command::new(STACK);
        stack.arg("kill").arg(self.folder.path()).arg(self.name).stdin(Stdio::null()).status().unwrap();
    }
}

/// A port for another program to listen on. It is outside the ranges of `scripts/stack` and of outgoing
/// connections, so it stays free meanwhile.
pub fn free_port() -> u16 {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let next =
        || 22_000 + (std::process::id().wrapping_mul(997) % 10_000 + TAKEN.fetch_add(1, Ordering::Relaxed)) % 10_000;
    let mut ports = std::iter::repeat_with(next).take(10_000).map(|port| port as u16);
    ports.find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).expect("a free port")
}
