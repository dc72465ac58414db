//! The Python and TypeScript packages, each built and then installed outside the checkout.

use tempfile::TempDir;

use crate::conformance::answer;
use crate::pgbouncer::Pooler;
use crate::rig::*;

async fn install(language: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    let script = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/install-client"));
    script.args([language]).args([folder.path()]).env("SENDONCE", env!("CARGO_BIN_EXE_sendonce")).output().await.ok();
    folder
}

/// Runs a package's own tests on an empty database, where its test kit installs the schema.
async fn run_own_tests(tests: Command) -> String {
    let rig = Rig::unmigrated(Servers::shared(), "").await;
    tests.env("TEST_DATABASE_URL", rig.url("owner")).output().await.ok()
}

/// Runs the example through PgBouncer and with no broker, kills it in mid-answer, and recovers its turn.
async fn kill_and_recover(gateway: impl Fn() -> Command) {
    let telegram = Receiver::start().await;
    telegram.answer(|_| answer(200, json!({"ok": true, "result": {"message_id": 1, "chat": {"id": 7}}})));
    let bot = format!("kind = 'telegram'\nurl = '{}'\ntoken = '1:test'\nrate_per_recipient = 'none'", telegram.url);
    let rig = Rig::new(&format!("[destinations.bot]\n{bot}")).await;
    rig.run(&format!("grant {} --recover", rig.role("app"))).await.ok();
    let _sendonce = rig.command("run --listen 127.0.0.1:0").unset("SENDONCE_AMQP_URL").spawn();
    let pooler = Pooler::start(&rig, "").await;
    let gateway = |arguments: &[&str], model_seconds: &str| {
        let command = gateway().args(arguments).env("DATABASE_URL", pooler.url(&rig, "app"));
        command.env("LEASE_SECONDS", "0.5").env("MODEL_SECONDS", model_seconds)
    };

    let ask = ["acme", "turn-42", "7", "Where is it?"];
    let mut first = gateway(&ask, "600").spawn();
    telegram.until_requests(1).await;
    rig.until_sql("select lease_ends_at > started_at + '1s' from sendonce.all_turns", "t").await;
    assert_eq!(first.log(), "calling a costly tool\n");
    first.kill();
    rig.until_sql("select lease_ends_at < now() - '0.2s'::interval from sendonce.all_turns", "t").await;
    assert_eq!(gateway(&[], "0").output().await.ok(), "recovered 1\n");
    assert_eq!(gateway(&ask, "0").output().await.ok(), "finished\n");

    rig.until_sql("select state from sendonce.all_effects", "sent").await;
    let texts: Vec<_> = telegram.requests().iter().map(Request::json).collect();
    assert!(texts[0]["text"].as_str().unwrap().starts_with("Your parcel"), "{texts:?}");
    assert!(texts[1..].iter().all(|edit| edit["message_id"] == 1), "{texts:?}");
    assert_eq!(texts.last().unwrap()["text"], "Good news: it arrives today.");
}

#[tokio::test]
async fn the_python_package_passes_its_tests_and_its_gateway_answers_once() {
    let folder = install("python").await;
    let python = || Command::new("python").folder(&folder).env("PYTHONPATH", folder.path().join("site"));
    assert!(run_own_tests(python().args(["-m", "pytest", "--tb=short"])).await.contains(" passed"));
    kill_and_recover(|| python().args(["gateway.py"])).await;
}

#[tokio::test]
async fn the_typescript_package_passes_its_tests_and_its_gateway_answers_once() {
    let folder = install("typescript").await;
    let node = || Command::new("node").folder(folder.path().join("app"));
    // The files share a database.
    let tests = node().args(["--test", "--test-concurrency=1", "--test-reporter=tap"]);
    assert!(
        run_own_tests(tests.args(["drivers", "effects", "turns"].map(|name| format!("{name}.test.js"))))
            .await
            .contains("- Prisma")
    );
    kill_and_recover(|| node().args(["gateway.mjs"])).await;
}
