// Somebody who answers a tenant's customers, and may settle what went wrong.

import assert from "node:assert/strict";
import { enqueue, follow, look, page, press, see, signIn, until } from "./browser.js";

export async function support() {
  await signIn("support");
  await findsAReceipt();
  await sendsAgainOnce();
  await readsAPieceInDoubt();
  await settlesTurns();
}

async function findsAReceipt() {
  const key = await enqueue("order-9", "mail", { to: "Ana <Ana@example.com>", subject: "Your receipt", text: "Thanks" });
  await until(key, { state: "sent" });
  await page.goto("/effects?turn=order-9");
  await see("Ana <Ana@example.com>");
  await see("Your receipt");

  const day = (await page.locator("tbody time").first().getAttribute("datetime"))?.slice(0, 10) ?? "";
  for (const [first, last, found] of /** @type {const} */ ([[day, day, 1], ["2020-01-01", "2020-01-02", 0]])) {
    await page.getByLabel("First day").fill(first);
    await page.getByLabel("Last day").fill(last);
    await Promise.all([page.waitForEvent("load"), press("Search")]);
    assert.equal(await page.locator("tbody tr").count(), found);
  }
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
