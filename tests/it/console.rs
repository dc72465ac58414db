//! The console over plain HTTP: who gets in, what they see, and what they may do.

use reqwest::redirect::Policy;
use reqwest::{Client, RequestBuilder, Response};

use crate::rig::*;

const EVERYTHING: &str = "--scope read,send,approve,resolve";

fn client() -> Client {
    Client::builder().no_proxy().redirect(Policy::none()).build().unwrap()
}

/// Somebody who has signed in.
struct Visitor {
    url: String,
    http: Client,
    cookie: String,
    csrf: String,
}

impl Visitor {
    async fn new(rig: &Rig, server: &Served, token: &str) -> Self {
        let (token, http) = (server.client(rig, token).await.token, client());
        let reply = http.post(format!("{}/login", server.url)).form(&[("token", token)]).send().await.unwrap();
        let cookie = header(&reply, "set-cookie").split(';').next().unwrap().into();
        let visitor = Self { url: server.url.clone(), http, cookie, csrf: String::new() };
        Self { csrf: values(&visitor.page("/").await, "csrf").remove(0), ..visitor }
    }

    async fn get(&self, path: &str) -> Response {
        self.http.get(format!("{}{path}", self.url)).header("cookie", &self.cookie).send().await.unwrap()
    }

    async fn page(&self, path: &str) -> String {
        text(self.get(path).await).await
    }

    fn form(&self, path: &str, fields: &[(&str, &str)]) -> RequestBuilder {
        self.http.post(format!("{}{path}", self.url)).header("cookie", &self.cookie).form(fields)
    }

    async fn post(&self, path: &str, fields: &[(&str, &str)]) -> Response {
        self.form(path, &[&[("csrf", self.csrf.as_str())], fields].concat()).send().await.unwrap()
    }

    /// Sends a list's form, and gives the path of the page that asks for confirmation.
    async fn propose(&self, query: &str, fields: &[(&str, &str)]) -> String {
        let now = chrono::Utc::now().to_rfc3339();
        let reply = self.post(&format!("/decisions{query}"), &[fields, &[("as_of", &now)]].concat()).await;
        header(&reply, "location").into()
    }

    /// Confirms a decision, and gives the page with its result.
    async fn confirm(&self, decision: &str) -> String {
        self.page(header(&self.post(decision, &[]).await, "location")).await
    }
}

async fn text(reply: Response) -> String {
    let (status, text) = (reply.status(), reply.text().await.unwrap());
    assert_eq!(status, 200, "{text}");
    text
}

fn header<'a>(reply: &'a Response, name: &str) -> &'a str {
    reply.headers().get(name).unwrap_or_else(|| panic!("no {name} in {reply:?}")).to_str().unwrap()
}

fn after(page: &str, start: &str) -> Vec<String> {
    page.split(start).skip(1).map(|rest| rest.split('"').next().unwrap().replace("&#38;", "&")).collect()
}

/// The values of a page's inputs of this name.
fn values(page: &str, name: &str) -> Vec<String> {
    after(page, &format!(r#"name="{name}" value=""#))
}

fn held(tenant: &str, turn: &str) -> Effect {
    effect("crm", json!({})).with("tenant", tenant).with("turn", turn).with("needs_approval", true)
}

async fn start(role: &str) -> (Receiver, Rig, Served) {
    let hook = Receiver::start().await;
    let rig = Rig::new(&hook.destination("crm", "0s")).await;
    let server = Served::start(rig.command(role)).await;
    (hook, rig, server)
}

#[tokio::test]
async fn only_a_live_token_that_may_read_gets_in() {
    let (_hook, rig, server) = start("serve").await;
    let http = client();
    let reply = http.get(format!("{}/effects?state=sent", server.url)).send().await.unwrap();
    assert_eq!(header(&reply, "location"), "/login?next=%2Feffects%3Fstate%3Dsent");
    assert!(header(&reply, "content-security-policy").starts_with("default-src 'none'; script-src 'self';"));

    let login =
        |token: &str, next: &str| http.post(format!("{}/login", server.url)).form(&[("token", token), ("next", next)]);
    let sender = server.client(&rig, "--tenant acme --scope send").await.token;
    for (token, status) in [("so_wrong", 401), ("", 401), (&sender, 403)] {
        let reply = login(token, "").send().await.unwrap();
        assert_eq!((reply.status().as_u16(), reply.headers().get("set-cookie")), (status, None));
    }
    let token = server.client(&rig, "--tenant acme").await.token;
    for (next, led_to) in
        [("/effects", "/effects"), ("//a.test", "/"), ("/\\a.test", "/"), ("/\t/a.test", "/"), ("http://a.test", "/")]
    {
        assert_eq!(header(&login(&token, next).send().await.unwrap(), "location"), led_to);
    }
    let behind_tls = login(&token, "").header("origin", server.url.replace("http", "https")).send().await.unwrap();
    assert!(header(&behind_tls, "set-cookie").ends_with("HttpOnly; SameSite=Lax; Secure"));
    assert_eq!(login(&token, "").header("origin", "http://a.test").send().await.unwrap().status(), 403);

    let visitor = Visitor::new(&rig, &server, "--tenant acme").await;
    server.with_token(visitor.cookie.split_once('=').unwrap().1).get("/v1/effects").await.refused(401, "unknown");
    rig.run("token revoke 3").await.ok();
    assert_eq!(header(&visitor.get("/").await, "location"), "/login");
}

#[tokio::test]
async fn signing_out_ends_a_copied_cookie_even_while_postgres_is_down() {
    let rig = Rig::new("").await;
    let postgres = Proxy::to(&rig.url("app")).await;
    let server = Served::start(rig.command("serve").env("SENDONCE_APP_DATABASE_URL", &postgres.url)).await;
    for is_down in [false, true] {
        let visitor = Visitor::new(&rig, &server, "--tenant acme").await;
        assert_eq!(visitor.form("/logout", &[("csrf", "another")]).send().await.unwrap().status(), 403);
        if is_down {
            postgres.cut();
        }
        assert!(header(&visitor.post("/logout", &[]).await, "set-cookie").contains("Max-Age=0"));
        postgres.mend();
        assert_eq!(header(&visitor.get("/").await, "location"), "/login");
        rig.until_sql("select count(*) from sendonce.sessions", "0").await;
    }
}

#[tokio::test]
async fn a_tenant_sees_itself_and_an_operator_opens_one_at_a_time() {
    let (_hook, rig, server) = start("serve").await;
    let (ours, theirs) = (rig.enqueue(held("acme", "our-turn")).await, rig.enqueue(held("globex", "their-turn")).await);

    let acme = Visitor::new(&rig, &server, &format!("--tenant acme {EVERYTHING}")).await;
    for path in ["/", "/effects", "/inbox/awaiting_approval"] {
        let page = acme.page(&format!("{path}?tenant=globex")).await;
        assert!(!page.contains("globex") && !page.contains("their-turn"), "{page}");
        assert!(page.contains(r#"<span class="badge awaiting_approval">1</span>"#), "{page}");
        assert!(path == "/" || page.contains(&ours));
    }
    for part in ["", "/html", "/message", "/files/1"] {
        assert_eq!(acme.get(&format!("/effects/{theirs}{part}?tenant=globex")).await.status(), 404);
    }
    for text in [&theirs, "their-turn", "globex"] {
        assert!(acme.page(&format!("/find?q={text}")).await.contains("Nothing found"));
    }
    let decision = acme.propose("?tenant=globex", &[("action", "cancel"), ("key", &theirs)]).await;
    assert!(acme.page(&decision).await.contains("there is no such effect"));
    assert!(acme.confirm(&decision).await.contains("0 effects cancelled"));
    let globex = Visitor::new(&rig, &server, "--tenant globex").await;
    assert_eq!(globex.get(&decision).await.status(), 404);
    assert_eq!(rig.effect(&theirs).await["state"], "awaiting_approval");

    let operator = Visitor::new(&rig, &server, "--operator --scope read").await;
    for path in ["/", "/effects", "/inbox/awaiting_approval"] {
        let page = operator.page(path).await;
        assert!(page.contains("acme") && page.contains("globex") && !page.contains("-turn"), "{page}");
    }
    let page = operator.page("/effects?tenant=globex").await;
    assert!(page.contains(&theirs) && !page.contains(&ours));
    let found = operator.get(&format!("/find?q=message-id%3D<{theirs}@example.com>")).await;
    assert_eq!(header(&found, "location"), format!("/effects/{theirs}?tenant=globex"));

    let users = "select distinct usename from pg_stat_activity where datname = current_database() and application_name ^@ 'sendonce'";
    rig.until_sql(users, &rig.role("app")).await;
}

#[tokio::test]
async fn an_action_takes_its_scope_and_a_form_from_this_session() {
    let (_hook, rig, server) = start("serve").await;
    let key = rig.enqueue(held("acme", "one")).await;
    let approve = [("action", "approve"), ("key", key.as_str())];
    let sender = Visitor::new(&rig, &server, "--tenant acme").await;
    let approver = Visitor::new(&rig, &server, "--tenant acme --scope read,approve --name ana").await;

    assert!(!values(&sender.page(&format!("/effects/{key}")).await, "action").contains(&"approve".into()));
    assert_eq!(sender.post("/decisions", &approve).await.status(), 403);
    let decision = approver.propose("", &approve).await;
    assert_eq!(sender.post(&decision, &[]).await.status(), 403);
    for (csrf, site) in [("", "same-origin"), (&sender.csrf, "same-origin"), (&approver.csrf, "same-site")] {
        let forged = approver.form(&decision, &[("csrf", csrf)]).header("sec-fetch-site", site);
        assert_eq!(forged.send().await.unwrap().status(), 403);
    }
    assert!(approver.page(&decision).await.contains("Approve 1 effect?"));
    assert_eq!(rig.effect(&key).await["state"], "awaiting_approval");

    // Once it is approved, an approver can no longer call it off.
    let rejection = approver.propose("", &[("action", "reject"), ("key", &key)]).await;
    assert!(approver.confirm(&decision).await.contains("1 effect approved"));
    assert!(approver.confirm(&rejection).await.contains("Skipped: it is pending"));

    let tries = format!(
        "insert into sendonce.events (key, tenant, event) select '{key}', 'acme', 'retry' from generate_series(1, 1500)"
    );
    rig.sql(&tries).await;
    let page = approver.page(&format!("/effects/{key}")).await;
    assert!(page.contains("<b>Approved</b>") && page.contains("by token 2 (ana)"), "{page}");
}

#[tokio::test]
async fn a_bulk_action_covers_all_pages_and_only_what_was_confirmed() {
    let (_hook, rig, server) = start("serve").await;
    let keys = rig.enqueue_all((0..60).map(|n| held("acme", &format!("turn-{n}")))).await;
    let visitor = Visitor::new(&rig, &server, &format!("--tenant acme {EVERYTHING}")).await;

    let first = visitor.page("/inbox/awaiting_approval").await;
    let second = visitor.page(&after(&first, r#"rel="next" href=""#)[0]).await;
    assert!(values(&(first + &second), "key").iter().rev().eq(&keys));
    assert_eq!(values(&visitor.page("/inbox/awaiting_approval?turn=turn-7").await, "key"), [keys[7].as_str()]);

    let decision = visitor.propose("?state=awaiting_approval", &[("action", "cancel"), ("all", "on")]).await;
    assert!(visitor.page(&decision).await.contains("Cancel 60 effects?"));
    let late = rig.enqueue(held("acme", "late")).await;
    assert!(visitor.confirm(&decision).await.contains("60 effects cancelled"));
    assert_eq!(values(&visitor.page("/inbox/awaiting_approval").await, "key"), [late]);
}

#[tokio::test]
async fn failures_that_cannot_be_retried_do_not_use_up_a_round_and_can_be_dismissed() {
    let (_hook, rig, server) = start("serve").await;
    let many = effect("crm", json!({})).with_sql("turn", "'turn-' || n");
    rig.sql(&format!("select count(*) from generate_series(1, 2010) n, {many}")).await;
    rig.sql("select count(sendonce.settle(sendonce.abandon(q, 'refused'))) from sendonce.queue q").await;
    rig.sql("select sendonce.erase(array(select id from sendonce.outcomes order by id limit 1005))").await;
    let visitor = Visitor::new(&rig, &server, &format!("--tenant acme {EVERYTHING}")).await;
    let all = async |action| visitor.propose("?state=failed", &[("action", action), ("all", "on")]).await;

    let decision = all("retry").await;
    let page = visitor.page(&decision).await;
    for words in ["Retry 1,000 effects?", "1,005 effects left out", "has been erased", "5 more stay"] {
        assert!(page.contains(words), "{words} in {page}");
    }
    // A double click, while the first holds its locks.
    let (first, second) = tokio::join!(visitor.confirm(&decision), visitor.confirm(&decision));
    assert!([first, second].iter().all(|page| page.contains("1,000 effects queued")));
    assert!(visitor.confirm(&all("dismiss").await).await.contains("1,000 effects dismissed"));
    let states = "select state, count(*) from sendonce.all_effects group by 1 order by 1";
    assert_eq!(rig.sql(states).await, "dismissed|1000\nfailed|10\npending|1000");
}

#[tokio::test]
async fn the_api_resends_once_for_each_doubt() {
    let (hook, rig, server) = start("run").await;
    hook.answer(|_| Reply::hang_up());
    let key = rig.enqueue(effect("crm", json!({}))).await;
    let api = server.client(&rig, "--tenant acme --scope resolve").await;
    let resend = async |as_of: &Value| {
        let answer = api.post(&format!("/v1/effects/{key}/resolve"), json!({"as": "resend", "as_of": as_of})).await;
        rig.until_state(&key, "in_doubt").await;
        answer
    };
    let first = rig.until_state(&key, "in_doubt").await["finished_at"].clone();
    resend(&Value::Null).await.ok();
    resend(&Value::Null).await.refused(409, "needs `as_of`");
    resend(&first).await.refused(409, "has ended again");
    let second = rig.effect(&key).await["finished_at"].clone();
    resend(&second).await.ok();
    resend(&second).await.refused(409, "has ended again");
    assert_eq!(hook.count(&key), 3);
}

#[tokio::test]
async fn a_tenant_pauses_only_its_own_and_cannot_end_an_operators_pause() {
    let hook = Receiver::start().await;
    let rig = Rig::new(&format!(
        "secret_key = '{SECRET_KEY}'\nallow_private = ['127.0.0.0/8']\n{}",
        hook.destination("crm", "0s")
    ))
    .await;
    let server = Served::start(rig.command("serve")).await;
    rig.run(&format!(
        "destination set own --tenant acme kind=webhook dedupe_window=0s url={} secret={WEBHOOK_SECRET}",
        hook.url
    ))
    .await
    .ok();
    let tenant = Visitor::new(&rig, &server, "--tenant acme --scope read,manage").await;
    let operator = Visitor::new(&rig, &server, "--operator --scope read,manage").await;
    let watcher = Visitor::new(&rig, &server, "--operator --scope read").await;
    for (who, name, action, status, paused) in [
        (&watcher, "crm", "pause", 403, ""),
        (&tenant, "crm", "pause", 422, ""),
        (&tenant, "own", "pause", 303, "own"),
        (&tenant, "own", "resume", 303, ""),
        (&tenant, "own", "pause", 303, "own"),
        (&operator, "own", "pause", 303, "own"),
        (&tenant, "own", "pause", 422, "own"),
        (&tenant, "own", "resume", 422, "own"),
        (&operator, "own", "resume", 303, ""),
    ] {
        let reply = who.post(&format!("/destinations/{name}?tenant=acme"), &[("action", action)]).await;
        assert_eq!(reply.status(), status, "{action} {name}");
        assert_eq!(rig.sql("select name from sendonce.destinations where paused_at is not null").await, paused);
    }
}

#[tokio::test]
async fn the_choice_of_tenant_is_among_all_that_have_such_effects() {
    let (_hook, rig, server) = start("serve").await;
    let many = effect("crm", json!({})).with_sql("tenant", "'failing-' || n");
    rig.sql(&format!("select count(*) from generate_series(1, 120) n, {many}")).await;
    rig.sql("select count(sendonce.settle(sendonce.abandon(q, 'refused'))) from sendonce.queue q").await;
    rig.enqueue(held("quiet", "one")).await;
    let page = Visitor::new(&rig, &server, "--operator").await.page("/inbox/awaiting_approval").await;
    assert!(page.contains(">quiet<") && !page.contains("failing-"), "{page}");
}

#[tokio::test]
async fn an_approver_sees_a_message_that_has_only_content_and_its_links_lead_nowhere() {
    let rig = Rig::new(
        "[destinations.mail]\nkind = 'smtp'\nurl = 'smtp://127.0.0.1:1'\nfrom = 'a@example.com'\ndry_run = true",
    )
    .await;
    let server = Served::start(rig.command("serve")).await;
    let html = "<A target=_self href=x><area/href=x><svg><a\nhref=x><set attributeName=target><abbr>";
    let files = json!([{"filename": "terms.txt", "content": "aGk="}]);
    let message = json!({"text": "\"".repeat(20_000) + "the end", "html": html, "attachments": files});
    let key = rig.enqueue(effect("mail", message).with("needs_approval", true)).await;
    let visitor = Visitor::new(&rig, &server, "--tenant acme --scope read,approve").await;
    let page = visitor.page(&format!("/effects/{key}")).await;
    assert!(["the end", "terms.txt", "<iframe"].iter().all(|part| page.contains(part)));
    assert_eq!(
        visitor.page(&format!("/effects/{key}/html")).await,
        "<!doctype html><A target=_blank  target=_self href=x><area target=_blank /href=x>\
         <svg><a target=_blank \nhref=x><wbr attributeName=target><abbr>"
    );
}

#[tokio::test]
async fn a_tenants_text_stays_text_and_a_huge_message_makes_a_small_page() {
    let (_hook, rig, server) = start("serve").await;
    let markup = r#""><img src=x>"#;
    let message = json!({"to": markup, "subject": markup, "text": markup, "html": "<LINK rel=preconnect><p>Hi"});
    let named =
        effect("crm", message).with("tenant", markup).with("turn", markup).with("slot", markup).with("lane", markup);
    let key = rig.enqueue(named.with("needs_approval", true)).await;
    let visitor = Visitor::new(&rig, &server, &format!("--operator {EVERYTHING}")).await;
    let tenant = "?tenant=%22%3E%3Cimg+src%3Dx%3E";
    let mut pages = vec![visitor.page("/").await];
    for path in ["/", "/effects", "/inbox/awaiting_approval", &format!("/effects/{key}")] {
        pages.push(visitor.page(&format!("{path}{tenant}")).await);
    }
    pages.push(visitor.page(&visitor.propose(tenant, &[("action", "approve"), ("key", &key)]).await).await);
    for page in pages {
        assert!(page.contains("img src=x") && !page.contains("<img src=x"), "{page}");
    }
    let mail = visitor.get(&format!("/effects/{key}/html{tenant}")).await;
    assert!(header(&mail, "content-security-policy").starts_with("sandbox; default-src 'none';"));
    assert!(text(mail).await.ends_with("<wbr rel=preconnect><p>Hi"));

    let huge =
        "jsonb_build_object('to', 'a@example.com', 'text', repeat('<', 12000000), 'html', repeat('y', 12000000))";
    let key = rig.enqueue(effect("crm", json!({})).with_sql("message", huge)).await;
    let size = async |part: &str| visitor.page(&format!("/effects/{key}{part}?tenant=acme")).await.len();
    assert!(size("").await < 300_000 && size("/html").await > 12_000_000 && size("/message").await > 24_000_000);

    for bad in [
        "/effects?tenant=acme&key=7",
        "/effects?tenant=acme&state=lost",
        "/effects?tenant=acme&since=yesterday",
        "/effects?tenant=acme&turn=%00",
        "/?tenant=%00",
    ] {
        assert_eq!(visitor.get(bad).await.status(), 422, "{bad}");
    }
}
