//! A real Postfix of a test's own, and its `smtp-sink`, which misbehaves on request. Neither passes a mail on.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;

use tempfile::TempDir;

use super::{Command, Process, free_port, until};

const QUEUES: &[&str] =
    &["active", "bounce", "corrupt", "defer", "deferred", "hold", "incoming", "pid", "private", "public", "trace"];

const SERVICES: &str = "\
cleanup  unix       n - n -   0 cleanup
qmgr     unix       n - n 300 1 qmgr
rewrite  unix       - - n -   - trivial-rewrite
bounce   unix       - - n -   0 bounce
defer    unix       - - n -   0 bounce
trace    unix       - - n -   0 bounce
discard  unix       - - n -   - discard
error    unix       - - n -   - error
retry    unix       - - n -   - error
lmtp     unix       - - n -   - lmtp
scache   unix       - - n -   1 scache
proxymap unix       - - n -   - proxymap
postlog  unix-dgram n - n -   1 postlogd
";

/// Queues what it accepts, logs it as sent, and discards it.
pub struct Postfix {
    pub port: u16,
    process: Process,
    folder: TempDir,
}

impl Postfix {
    pub async fn start() -> Self {
        Self::with("").await
    }

    /// With more lines for `main.cf`.
    pub async fn with(settings: &str) -> Self {
        Self::on(free_port(), settings).await
    }

    /// On the port of one that has been dropped, as if it had been set up anew.
    pub async fn on(port: u16, settings: &str) -> Self {
        let (root, folder) = (root(), TempDir::new().unwrap());
        let here = folder.path().display();
        for name in QUEUES.iter().chain(&["data"]) {
            fs::create_dir(folder.path().join(name)).unwrap();
        }
        // Postfix insists on being root and on switching users. fakeroot lets it believe in both.
        let main = format!(
            "compatibility_level = 3.6\nmyhostname = relay.example\nmydestination =\nalias_maps =\n\
             inet_interfaces = 127.0.0.1\ninet_protocols = ipv4\nsmtpd_peername_lookup = no\n\
             default_transport = discard\nrelay_transport = discard\nin_flow_delay = 0\nsmtpd_error_sleep_time = 0\n\
             queue_directory = {here}\ndata_directory = {here}/data\n\
             maillog_file = {here}/mail.log\nmaillog_file_prefixes = {here}\n\
             daemon_directory = {root}/usr/lib/postfix/sbin\nmeta_directory = {root}/etc/postfix\n\
             mail_owner = daemon\nsetgid_group = mail\n\
             import_environment = MAIL_CONFIG LD_LIBRARY_PATH LD_PRELOAD FAKEROOTKEY FAKED_MODE TZ\n{settings}\n"
        );
        for (name, content) in
            [("main.cf", main), ("master.cf", format!("127.0.0.1:{port} inet n - n - - smtpd\n{SERVICES}"))]
        {
            // Postfix waits for a file that has just been written to settle.
            fs::write(folder.path().join(name), content).unwrap();
            let file = fs::File::open(folder.path().join(name)).unwrap();
            file.set_modified(std::time::UNIX_EPOCH).unwrap();
        }
        // `-e` ends it after ten minutes even if the test is killed.
        let process = Command::new("fakeroot")
            .args([&format!("{root}/usr/lib/postfix/sbin/master"), "-s", "-e", "600"])
            .env("LD_LIBRARY_PATH", format!("{root}/usr/lib/postfix"))
            .env("MAIL_CONFIG", folder.path())
            .spawn();
        let postfix = Self { port, process, folder };
        postfix.until_logged("daemon started").await;
        postfix
    }

    /// TOML for a destination that sends here. More keys may follow it.
    pub fn destination(&self, name: &str) -> String {
        destination(name, self.port)
    }

    pub fn log_file(&self) -> PathBuf {
        self.folder.path().join("mail.log")
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.log_file()).unwrap_or_default()
    }

    pub async fn until_logged(&self, text: &str) {
        until(&format!("Postfix to log {text:?}"), async || self.log().contains(text)).await;
    }

    /// The recipient of each delivery so far, sorted.
    pub fn delivered(&self) -> Vec<String> {
        let recipient = |line: &str| Some(line.split_once(": to=<")?.1.split_once('>')?.0.to_owned());
        let mut all: Vec<_> =
            self.log().lines().filter(|line| line.contains("status=sent")).filter_map(recipient).collect();
        all.sort();
        all
    }
}

impl Drop for Postfix {
    /// Only on SIGTERM does the master take its children along, and fakeroot its daemon.
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- Postfix\n{:.8000}", self.log());
        }
        let Ok(id) = fs::read_to_string(self.folder.path().join("pid/master.pid")) else { return };
        if self.process.is_running() {
            std::process::Command::new("sh").args(["-c", &format!("kill {}", id.trim())]).status().unwrap();
        }
        while self.process.is_running() {
            std::thread::yield_now();
        }
    }
}

/// Keeps each mail that reaches its final dot.
pub struct Sink {
    pub port: u16,
    _process: Process,
    folder: TempDir,
}

impl Sink {
    /// With `smtp-sink`'s options: `-q .` hangs up after the final dot, `-r RCPT` defers, `-f DATA` refuses.
    pub async fn with(options: &[&str]) -> Self {
        Self::on(free_port(), options).await
    }

    pub async fn on(port: u16, options: &[&str]) -> Self {
        let (root, folder) = (root(), TempDir::new().unwrap());
        // It will not run as root, and the user that it becomes must write here.
        let is_root = folder.path().metadata().unwrap().uid() == 0;
        if is_root {
            fs::set_permissions(&folder, Permissions::from_mode(0o733)).unwrap();
        }
        let process = Command::new(format!("{root}/usr/sbin/smtp-sink"))
            .args(if is_root { &["-u", "nobody"][..] } else { &[] })
            .args(options)
            .args(["-4", "-d", "mail-", &format!("127.0.0.1:{port}"), "128"])
            .env("LD_LIBRARY_PATH", format!("{root}/usr/lib/postfix"))
            .folder(&folder)
            .spawn();
        until("smtp-sink to listen", async || tokio::net::TcpStream::connect(("127.0.0.1", port)).await.is_ok()).await;
        Self { port, _process: process, folder }
    }

    /// TOML for a destination that sends here. More keys may follow it.
    pub fn destination(&self, name: &str) -> String {
        destination(name, self.port)
    }

    /// Each mail as it came. The file of one that is under way is still empty or incomplete.
    pub fn mails(&self) -> Vec<String> {
        let files = fs::read_dir(&self.folder).unwrap();
        files.filter_map(|file| fs::read_to_string(file.ok()?.path()).ok()).filter(|mail| !mail.is_empty()).collect()
    }
}

fn destination(name: &str, port: u16) -> String {
    format!("[destinations.{name}]\nkind = 'smtp'\nurl = 'smtp://127.0.0.1:{port}'\nfrom = 'no-reply@acme.example'\n")
}

fn root() -> String {
    std::env::var("STACK_POSTFIX").expect("STACK_POSTFIX is not set: run the tests with scripts/test")
}
