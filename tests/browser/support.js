// Somebody who answers a tenant's customers, and may settle what went wrong.

import assert from "node:assert/strict";
import { api, enqueue, find, follow, look, page, press, see, signIn, until } from "./browser.js";

export async function support() {
  await signIn("support");
  await findsAReceipt();
  await liftsASuppression();
  await seesWhatAnEffectWaitsFor();
  await sendsAgainOnce();
  await readsAPieceInDoubt();
  await readsADryRun();
  await settlesTurns();
}

async function findsAReceipt() {
  const key = await enqueue("order-9", "mail", { to: "Ana <Ana@example.com>", subject: "Your receipt", text: "Thanks" });
  await until(key, { state: "sent" });
  await api(`/effects/${key}/deliveries`, { recipient: "ana@example.com", status: "bounced", detail: "550 no such user" });
  await find("ana@example.com");
  await see("Bounced ana@example.com");
  await look("recipient");
  await see("Ana <Ana@example.com>");
  await see("Your receipt");

  const day = (await page.locator("tbody time").first().getAttribute("datetime"))?.slice(0, 10) ?? "";
  for (const [first, last, found] of /** @type {const} */ ([[day, day, 1], ["2020-01-01", "2020-01-02", 0]])) {
    await page.getByLabel("First day").fill(first);
    await page.getByLabel("Last day").fill(last);
    await Promise.all([page.waitForEvent("load"), press("Search")]);
    assert.equal(await page.locator("tbody tr").count(), found);
  }
  await page.goto(`/effects/${key}`);
  await see("550 no such user");
}

async function liftsASuppression() {
  await follow("Suppressions");
  await page.getByLabel("Stop all mail to").fill("bo@example.com");
  await page.getByLabel("Reason").fill("asked by phone");
  await press("Suppress");
  await see("asked by phone");
  await follow("Suppressions");
  await look("suppressions");
  await page.getByRole("row", { name: "ana@example.com" }).getByRole("button", { name: "Lift" }).click();
  await see("ana@example.com is not suppressed");
}

async function seesWhatAnEffectWaitsFor() {
  await page.goto("/effects?turn=payout&state=pending");
  await see("Waits for another effect");
  await page.locator("tbody a").first().click();
  await see("It waits for payout / reply, which is awaiting approval");
  await look("waiting");
}

async function sendsAgainOnce() {
  const key = await enqueue("unanswered", "silent", { resend: true });
  await until(key, { state: "in_doubt" });
  const propose = async () => {
    await page.goto(`/effects/${key}`);
    await press("Send again");
    await see("may get it twice");
    return page.url();
  };
  const [earlier] = [await propose(), await propose()];
  await press("Send 1 effect again");
  await see("1 effect queued");
  await until(key, { state: "in_doubt", attempts: 2 });

  await page.reload();
  await see("1 effect queued");
  await page.goto(earlier);
  await press("Send 1 effect again");
  await see("it has ended again since this was decided");
}

async function readsAPieceInDoubt() {
  const key = await enqueue("long-answer", "bot", { to: "42", text: `First words. ${"More words. ".repeat(500)}` });
  await until(key, { state: "in_doubt" });
  await page.goto(`/effects/${key}`);
  await page.getByRole("row", { name: "piece 1" }).getByText("First words.").waitFor();
  await look("pieces");
}

async function readsADryRun() {
  const key = await enqueue("rehearsal", "staging", { to: "cy@example.com", subject: "Only a test", text: "Hi" });
  await until(key, { state: "sent" });
  await page.goto(`/effects/${key}`);
  await see("nobody got it");
  await see("Subject: Only a test");
  await look("dry-run");
}

async function settlesTurns() {
  for (const [turn, action, state] of /** @type {const} */ ([["answer-7", "Run again", "Running"], ["answer-8", "Dismiss", "Finished"]])) {
    await follow(/^Turns set aside/);
    await look("turns");
    await follow(turn);
    await see("Where is my parcel?");
    await look("turn");
    await press(action);
    await page.getByRole("heading", { name: `${turn} ${state}` }).waitFor();
  }
  await follow(/^Turns set aside/);
  await see("No turn is set aside");
}
