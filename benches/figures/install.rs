//! An install of sendonce with a database of its own, and its processes.

use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sqlx::{AssertSqlSafe, Connection, PgConnection};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use url::Url;
use uuid::Uuid;

use crate::measure::MB;

pub struct Install {
    pub name: String,
    pub port: u16,
    /// Where sendonce's processes find Postgres, which may be through a proxy.
    pub port_for_sendonce: u16,
    folder: PathBuf,
    postgres: Url,
    amqp: String,
}

pub fn variable(name: &str) -> Result<String> {
    std::env::var(name).with_context(|| format!("{name} is not set: run scripts/bench"))
}

async fn execute(url: &str, sql: &str) -> Result<()> {
    sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut PgConnection::connect(url).await?).await?;
    Ok(())
}

impl Install {
    /// A migrated install with this TOML as its configuration file.
    pub async fn new(config: &str) -> Result<Self> {
        let install = Self::empty().await?;
        install.configure(config).await?;
        Ok(install)
    }

    /// A database with nothing in it.
    pub async fn empty() -> Result<Self> {
        let name = format!("bench_{}", &Uuid::new_v4().simple().to_string()[..12]);
        let folder = PathBuf::from(variable("BENCH_FOLDER")?).join(&name);
        std::fs::create_dir(&folder)?;
        let (postgres, amqp): (Url, _) = (variable("STACK_POSTGRES_URL")?.parse()?, variable("STACK_AMQP_URL")?);
        let port = postgres.port().context("STACK_POSTGRES_URL has no port")?;
        let install = Self { name: name.clone(), port, port_for_sendonce: port, folder, postgres, amqp };
        install.as_superuser(&format!("create role {name}_owner login; create role {name}_app login")).await?;
        install.as_superuser(&format!("create database {name} owner {name}_owner")).await?;
        Ok(install)
    }

    pub async fn configure(&self, config: &str) -> Result<()> {
        self.file("sendonce.toml", config)?;
        self.run("migrate").await.map(drop)
    }

    /// Writes a file in the folder where commands run.
    pub fn file(&self, name: &str, content: &str) -> Result<PathBuf> {
        let path = self.folder.join(name);
        std::fs::write(&path, content)?;
        Ok(path)
    }

    /// The database's URL for the role `owner` or `app`.
    pub fn url(&self, role: &str) -> String {
        self.url_at(self.port, role)
    }

    fn url_at(&self, port: u16, role: &str) -> String {
        format!("postgres://{0}_{role}@127.0.0.1:{port}/{0}", self.name)
    }

    pub async fn connect(&self, role: &str) -> Result<PgConnection> {
        Ok(PgConnection::connect(&self.url(role)).await?)
    }

    pub async fn sql(&self, sql: &str) -> Result<()> {
        execute(&self.url("owner"), sql).await
    }

    pub async fn as_superuser(&self, sql: &str) -> Result<()> {
        execute(self.postgres.as_str(), sql).await
    }

    /// The one number that the owner's query gives.
    pub async fn number(&self, query: &str) -> Result<f64> {
        let query = AssertSqlSafe(format!("select ({query})::float8"));
        Ok(sqlx::query_scalar(query).fetch_one(&mut self.connect("owner").await?).await?)
    }

    /// Runs `sendonce WORDS` to its end, and gives what it printed.
    pub async fn run(&self, words: &str) -> Result<String> {
        let output = self.command(words).output().await.context("cannot run sendonce")?;
        ensure!(output.status.success(), "`sendonce {words}` failed: {}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?)
    }

    /// Starts `run` or `serve`, and passes its warnings on.
    pub async fn spawn(&self, role: &str) -> Result<Process> {
        let mut child = self.command(&format!("{role} --listen 127.0.0.1:0")).stderr(Stdio::piped()).spawn()?;
        let mut log = BufReader::new(child.stderr.take().context("no pipe")?).lines();
        let mut last = String::new();
        let address = loop {
            last = log.next_line().await?.with_context(|| format!("`sendonce {role}` ended: {last}"))?;
            if let Some(address) = last.split("http://").nth(1).filter(|_| last.contains("listening on")) {
                break address.split([' ', '/']).next().unwrap_or_default().to_owned();
            }
        };
        tokio::spawn(async move {
            while let Ok(Some(line)) = log.next_line().await {
                if !line.contains("INFO") {
                    eprintln!("{line}");
                }
            }
        });
        Process::of(child, address)
    }

    /// Frees the disk for the next scenario.
    pub async fn remove(self) -> Result<()> {
        self.as_superuser(&format!("drop database {} with (force)", self.name)).await
    }

    fn command(&self, words: &str) -> Command {
        let program = std::env::var_os("SENDONCE_BIN").unwrap_or(env!("CARGO_BIN_EXE_sendonce").into());
        let mut command = Command::new(program);
        (command.args(words.split_whitespace()).current_dir(&self.folder).kill_on_drop(true).env_clear())
            .env("SENDONCE_CONFIG", "sendonce.toml")
            .env("SENDONCE_DATABASE_URL", self.url_at(self.port_for_sendonce, "owner"))
            .env("SENDONCE_APP_DATABASE_URL", self.url_at(self.port_for_sendonce, "app"))
            .envs(crate::receiver::authority().map(|path| ("SSL_CERT_FILE", path)))
            .env("SENDONCE_AMQP_URL", &self.amqp)
            .env("SENDONCE_AMQP__PREFIX", &self.name);
        command
    }
}

pub struct Process {
    pub address: String,
    id: u32,
    child: Child,
}

impl Process {
    pub fn of(child: Child, address: String) -> Result<Self> {
        Ok(Self { id: child.id().context("no process id")?, child, address })
    }

    pub fn memory_mb(&self) -> Result<f64> {
        self.status_mb("VmRSS:")
    }

    pub fn peak_memory_mb(&self) -> Result<f64> {
        self.status_mb("VmHWM:")
    }

    pub fn cpu_time(&self) -> Result<Duration> {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.id))?;
        let fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
        // User and system time, in hundredths of a second.
        let ticks = fields.skip(11).take(2).map(str::parse::<u64>).sum::<Result<u64, _>>()?;
        Ok(Duration::from_millis(10 * ticks))
    }

    /// Stops cleanly, so that nothing is left in doubt.
    pub async fn stop(mut self) -> Result<()> {
        Command::new("sh").args(["-c", &format!("kill {}", self.id)]).status().await?;
        let status = self.child.wait().await?;
        ensure!(status.success(), "sendonce ended with {status}");
        Ok(())
    }

    fn status_mb(&self, field: &str) -> Result<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.id))?;
        let value = status.lines().find_map(|line| line.strip_prefix(field)).context("the process has ended")?;
        Ok(value.trim_end_matches("kB").trim().parse::<f64>()? * 1024.0 / MB)
    }
}
