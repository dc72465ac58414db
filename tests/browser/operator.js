// The person on call, whose token opens every tenant.

import assert from "node:assert/strict";
import { button, enqueue, find, follow, look, page, press, see, signIn } from "./browser.js";

const { MAIL_KEY = "" } = process.env;

export async function operator() {
  await signIn("so_wrong");
  await see("unknown or revoked");
  await look("login");
  await signIn("operator");
  assert.equal(await page.evaluate(() => document.cookie), "");
  await look("overview");

  await followsTheOverview();
  await findsThings();
  await settlesDoubts();
  await looksAtADestination();
  await signsOut();
}

async function followsTheOverview() {
  const tile = page.locator(".tile.pending");
  const later = { send_at: "2100-01-01T00:00:00Z" };
  await tile.focus();
  await enqueue("later-1", "crm", {}, later);
  await tile.getByText("3", { exact: true }).waitFor();
  assert(await tile.evaluate((link) => link === document.activeElement), "the link has lost the focus");

  await page.getByText("Throughput").selectText();
  await see("Updates are paused");
  await enqueue("later-2", "crm", {}, later);
  await page.evaluate(() => getSelection()?.empty());
  await tile.getByText("4", { exact: true }).waitFor();

  await follow(/^Waiting/);
  await follow("initech");
  assert.equal(await page.locator("tbody tr").count(), 3);
}

async function findsThings() {
  // The line's first UUID is the provider's own.
  await find(`id=0b6f3c1e-5a52-4c0e-9f0a-1d2e3f405162 message-id=<${MAIL_KEY}@example.com> status=sent`);
  await see("<script>alert('subject')</script>");
  const mail = page.frameLocator("iframe");
  await mail.getByText("Track it").click();
  await mail.getByText("Thank you for your order").waitFor();
  assert.equal(await mail.getByText("a script ran").count(), 0);

  await find("no such thing");
  await see("Nothing found");
  await find("Ana@example.com");
  await page.waitForURL("/effects?tenant=acme&to=Ana%40example.com");
  await find("later-1");
  await page.waitForURL("/effects?tenant=initech&turn=later-1");
  await find("globex");
  await page.waitForURL("/?tenant=globex");
  await see("HTTP 401");

  // As a tenant would copy it.
  await page.goto(`/effects/${MAIL_KEY}`);
  await see("ana@example.com");
  for (const path of ["/no/such/page", "/effects/7", "/logout"]) {
    await page.goto(path);
    await see("Go to the overview");
  }
}

async function settlesDoubts() {
  await page.goto("/effects?tenant=acme");
  await look("effects");
  await page.getByLabel("State").selectOption("failed");
  await press("Search");
  await page.waitForURL(/state=failed/);
  assert.equal(await page.locator("tbody tr").count(), 2);

  await page.goto("/inbox/in_doubt");
  await look("tenants");
  await page.goto("/inbox/in_doubt?tenant=acme&destination=crm");
  assert(await button("Mark as sent").isDisabled());
  await page.getByLabel("Select this page").check();
  await page.locator("tbody input").first().uncheck();
  await see("2 selected");
  await look("inbox");
  await press("Send again");
  await see("may get it twice");
  await look("confirm");
  await page.locator("tbody a").first().click();
  await see("Timeline");
  await page.goBack();
  await follow("Go back");

  await page.getByLabel("Select this page").check();
  await press("Mark as sent");
  await press("Mark 3 effects as sent");
  await see("3 effects marked as sent");
  await look("done");
  await follow("Back to the inbox");
  assert.equal(await page.getByLabel("Destination").inputValue(), "crm");
}

async function looksAtADestination() {
  await page.goto("/destinations");
  await look("destinations");
  await follow("crm");
  await see("HTTP 422");
  await press("Pause for all tenants");
  await see(/^Paused for/);
  await look("destination");
  await press("Resume");
  await button("Pause").waitFor();
}

async function signsOut() {
  const copied = await page.context().cookies();
  await press("Sign out");
  await page.getByLabel("Token").waitFor();
  await page.context().addCookies(copied);
  await page.goto("/effects");
  await page.getByLabel("Token").waitFor();
}
