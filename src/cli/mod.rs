//! The `sendonce` command.

mod act;
mod destination;
mod doctor;
mod enqueue;
mod erase;
mod evidence;
mod filter;
mod follow;
mod logs;
mod look;
mod output;
mod pause;
mod reload;
mod restored;
mod roles;
mod setup;
mod status;
mod stream;
mod suppress;
mod token;

use std::path::PathBuf;
use std::process::ExitCode;

use anstream::{eprintln, print};
use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;
use tokio::runtime::{Builder, Runtime};

use crate::Engine;
use crate::config::{Config, Policy, Settings};
use crate::db::effects::Action;
use logs::Logs;
use reload::Reload;
use roles::Role;

/// Sends each mail, chat message and webhook once, from a Postgres transaction.
#[derive(Parser)]
#[command(
    name = "sendonce",
    version,
    after_help = "Examples:
  sendonce migrate && sendonce run
  sendonce status
  sendonce list --state in_doubt

Exit status: 0 on success, 1 on a failure, a failed check or a skipped key, 2 on a mistake in the arguments."
)]
struct Cli {
    /// Settings in TOML [default: $SENDONCE_CONFIG, else config/sendonce.toml if it exists]
    #[arg(long, global = true, value_name = "FILE", help_heading = "Global options")]
    config: Option<PathBuf>,
    /// Variables, one NAME=value a line. The environment overrides them
    #[arg(long, global = true, value_name = "FILE", help_heading = "Global options")]
    env_file: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Install or upgrade the schema, grant the restricted role, and register the destinations
    Migrate,
    /// Print SQL that installs the schema in an empty database
    #[command(
        after_help = "Examples:\n  sendonce schema | psql --single-transaction postgres://owner@localhost/app_test"
    )]
    Schema,
    /// Let a database role enqueue and read
    Grant(setup::Grant),
    /// Run relay, worker and HTTP server in one process
    Run(roles::Listen),
    /// Decide what goes next, and publish its keys
    Relay(roles::MayListen),
    /// Send what the relay publishes
    Worker(roles::MayListen),
    /// Serve the HTTP API and the console
    Serve(roles::Listen),
    /// Create, list and revoke tokens for the API and the console
    #[command(subcommand)]
    Token(token::Token),
    /// Set, list and remove tenants' own destinations
    #[command(subcommand)]
    Destination(destination::Destination),
    /// Enqueue one effect, or a file of them
    Enqueue(Box<enqueue::Enqueue>),
    /// Show a chat message while it is being written
    Stream(stream::Stream),
    /// Count effects, and say why each destination waits
    Status(status::Status),
    /// List effects, newest first
    List(look::List),
    /// Show one effect, with its message, parts and timeline
    Show(look::Show),
    /// Send again the parts of failed effects that nobody got
    #[command(after_help = "Examples:\n  sendonce retry KEY\n  sendonce retry --destination mail --since 2h --yes")]
    Retry(act::Targets),
    /// Cancel effects of which nothing has been sent
    #[command(
        after_help = "Examples:\n  sendonce cancel KEY\n  sendonce cancel --tenant acme --turn newsletter-12 --yes"
    )]
    Cancel(act::Targets),
    /// Let go effects that await approval
    #[command(after_help = "Examples:\n  sendonce approve KEY --by ana\n  sendonce approve --tenant acme --yes")]
    Approve(act::Targets),
    /// Settle effects that are in doubt
    #[command(after_help = "Examples:
  sendonce resolve KEY --sent
  sendonce resolve --seen-in accepted.log --destination mail
  sendonce resolve --resend --destination mail --yes")]
    Resolve {
        #[command(flatten)]
        verdict: act::Verdict,
        #[command(flatten)]
        targets: act::Targets,
    },
    /// Hold a destination's effects, and stop the clock on which they are given up
    #[command(after_help = "Examples:\n  sendonce pause mail\n  sendonce pause crm --tenant acme")]
    Pause(pause::Switch),
    /// End a destination's pause, or try one that is down at once
    #[command(after_help = "Examples:\n  sendonce resume mail\n  sendonce resume crm --tenant acme")]
    Resume(pause::Switch),
    /// Take deliveries from Postfix's log, which settles the doubt about each mail that arrived
    Follow(follow::Follow),
    /// Send nothing more to these addresses
    Suppress(suppress::Suppress),
    /// Send to these addresses again
    Unsuppress(suppress::Addresses),
    /// List the addresses to which a tenant sends nothing
    Suppressions(suppress::Suppressions),
    /// Erase a tenant's messages and turn data, or one person's, and keep the keys
    Erase(erase::Erase),
    /// Check roles, policies, durability, broker and destinations, sending nothing
    Doctor(doctor::Doctor),
    /// Settle what is held after a restore or a failover
    Restored(restored::Restored),
    /// Print a shell's completion script
    #[command(
        after_help = "Examples:\n  source <(sendonce completions bash)\n  sendonce completions zsh > ~/.zfunc/_sendonce"
    )]
    Completions { shell: Shell },
}

pub fn main() -> ExitCode {
    match start(Cli::parse()) {
        Ok(code) => code,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn start(cli: Cli) -> Result<ExitCode> {
    // These must work whatever the configuration.
    match cli.command {
        Command::Completions { shell } => return completions(shell),
        Command::Schema => return schema(),
        _ => {}
    }
    let config = Config::load(cli.config.as_deref(), cli.env_file.as_deref())?;
    let reload = Reload { logs: Logs::start(&config.log), file: cli.config, env_file: cli.env_file };
    let runtime = runtime(&config)?;
    let result = runtime.block_on(run(cli.command, Engine::new(config), reload));
    // A name lookup that hangs must not keep the process alive.
    runtime.shutdown_background();
    result
}

/// One thread, unless a destination has so many sends in flight that a second pays for the hand-overs between them.
/// One thread also starts effects in the order in which they came, which shows where only a few are in flight.
fn runtime(config: &Config) -> Result<Runtime> {
    const MANY: usize = 128;
    // A setting that cannot be read is reported when its destination is opened.
    let has_many =
        |settings: &Settings| Policy::take(&mut settings.clone()).is_ok_and(|policy| policy.concurrency >= MANY);
    Ok(match config.destinations.values().any(has_many) {
        true => Builder::new_multi_thread().worker_threads(2).enable_all().build()?,
        false => Builder::new_current_thread().enable_all().build()?,
    })
}

async fn run(command: Command, engine: Engine, reload: Reload) -> Result<ExitCode> {
    match command {
        Command::Migrate => setup::migrate(&engine).await?,
        Command::Schema => return schema(),
        Command::Enqueue(enqueue) => enqueue.run(&engine).await?,
        Command::Stream(stream) => stream.run(&engine).await?,
        Command::Grant(grant) => grant.run(&engine).await?,
        Command::Run(on) => {
            roles::run(engine, reload, &[Role::Relay, Role::Worker, Role::Serve], Some(on.listen)).await?
        }
        Command::Relay(on) => roles::run(engine, reload, &[Role::Relay], on.listen).await?,
        Command::Worker(on) => roles::run(engine, reload, &[Role::Worker], on.listen).await?,
        Command::Serve(on) => roles::run(engine, reload, &[Role::Serve], Some(on.listen)).await?,
        Command::Destination(destination) => destination.run(&engine).await?,
        Command::Token(token) => token.run(&engine).await?,
        Command::Status(status) => return status.run(&engine).await,
        Command::List(list) => list.run(&engine).await?,
        Command::Show(show) => show.run(&engine).await?,
        Command::Retry(targets) => return targets.run(Action::Retry, &engine).await,
        Command::Cancel(targets) => return targets.run(Action::Cancel, &engine).await,
        Command::Approve(targets) => return targets.run(Action::Approve, &engine).await,
        Command::Resolve { verdict, targets } => return verdict.run(targets, &engine).await,
        Command::Pause(switch) => switch.pause(&engine).await?,
        Command::Resume(switch) => switch.resume(&engine).await?,
        Command::Follow(follow) => follow.run(&engine).await?,
        Command::Suppress(suppress) => suppress.run(&engine).await?,
        Command::Unsuppress(addresses) => addresses.unsuppress(&engine).await?,
        Command::Suppressions(suppressions) => suppressions.run(&engine).await?,
        Command::Erase(erase) => erase.run(&engine).await?,
        Command::Doctor(doctor) => return doctor.run(&engine).await,
        Command::Restored(restored) => restored.run(&engine).await?,
        Command::Completions { shell } => return completions(shell),
    }
    Ok(ExitCode::SUCCESS)
}

fn schema() -> Result<ExitCode> {
    print!("{}", crate::sql::install());
    Ok(ExitCode::SUCCESS)
}

fn completions(shell: Shell) -> Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "sendonce", &mut script);
    print!("{}", String::from_utf8(script)?);
    Ok(ExitCode::SUCCESS)
}
