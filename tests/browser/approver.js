// Somebody who may only read and approve, and must see all that they let go.

import assert from "node:assert/strict";
import { readFile } from "node:fs/promises";
import { button, enqueue, follow, look, page, press, see, signIn, until } from "./browser.js";

const HELD = { needs_approval: true };
const PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg==";

export async function approver() {
  await signIn("approver");
  await seesAllOfAMail();
  await seesAllOfAWebhook();
  await approvesWhatWasTicked();
}

async function seesAllOfAMail() {
  const html = `<img id="logo" src="cid:logo%40acme"><img alt="" src="data:image/png;base64,${"A".repeat(700_000)}">
    <p>Pay to the new account</p>`;
  const attachments = [
    { filename: "invoice\u202efdp.exe", content: btoa("the invoice") },
    { filename: "logo.png", content_type: "image/png", content_id: "<logo@acme>", content: PIXEL },
  ];
  const mail = { to: "bo@example.com", subject: "Your invoice", text: "Hello. ".repeat(6000), html, attachments };
  const key = await enqueue("invoice", "mail", { ...mail, headers: { "X-Campaign": "spring" } }, HELD);
  await page.goto(`/effects/${key}`);
  await see("Only the start is shown");
  await see("spring");
  const frame = page.frameLocator("iframe");
  await frame.getByText("Pay to the new account").waitFor();
  for (const picture of [frame.locator("#logo"), page.locator(".picture")]) {
    assert.equal(await picture.evaluate((/** @type {HTMLImageElement} */ it) => it.decode().then(() => it.naturalWidth)), 1);
  }
  await look("effect");

  const [file] = await Promise.all([page.waitForEvent("download"), page.getByText("invoice[U+202E]fdp.exe").first().click()]);
  assert.deepEqual([file.suggestedFilename(), await readFile(await file.path(), "utf8")], ["invoice_fdp.exe", "the invoice"]);

  await press("Reject");
  await press("Reject 1 effect");
  await follow("Back to the effect");
  await see("Rejected");
  await until(key, { state: "cancelled" });
}

async function seesAllOfAWebhook() {
  await page.goto("/inbox/awaiting_approval?turn=payout");
  await page.locator("tbody a").first().click();
  await see('"amount": 12345678901234567890123.10');
}

async function approvesWhatWasTicked() {
  const ticked = await enqueue("ticked", "crm", {}, HELD);
  await enqueue("opened", "crm", {}, HELD);
  await page.goto("/inbox/awaiting_approval");
  await page.getByLabel("Select ticked").check();
  await follow("opened");
  await enqueue("newcomer", "crm", {}, HELD);
  await page.goBack();
  await see("newcomer");
  await see("1 selected");
  await press("Approve");
  await button("Approve 1 effect").dblclick();
  await see("1 effect approved");
  await see(ticked);
  await until(ticked, { state: "sent" });
}
