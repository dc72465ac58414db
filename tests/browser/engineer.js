// A tenant's engineer, who connects a webhook of the tenant's own.

import assert from "node:assert/strict";
import { button, enqueue, follow, look, page, press, see, signIn, until } from "./browser.js";

const { HOOK_URL = "", HOOK_SECRET = "" } = process.env;

export async function engineer() {
  await signIn("engineer");
  await page.goto("/destinations/crm");
  assert.equal(await button("Pause").count(), 0, "a tenant is offered to pause a shared destination");

  await follow("Destinations");
  await follow("Add a destination");
  await page.getByLabel("Name").fill("orders/eu");
  await page.getByLabel("URL").fill(HOOK_URL);
  await press("Save and check");
  await see(/Nothing was saved: missing setting/);
  await look("setup");
  await page.getByLabel("Other settings").fill(`secret = "${HOOK_SECRET}"\ndedupe_window = "0s"\n`);
  await press("Save and check");
  await see("The check passed");
  await see(new URL(HOOK_URL).host);
  assert(!(await page.content()).includes(HOOK_SECRET));

  await press("Pause");
  await see(/^Paused for/);
  const key = await enqueue("first-order", "orders/eu", { status: 422 });
  await press("Resume");
  await until(key, { state: "failed" });
  await follow("Check");
  await see("HTTP 422");
  await look("own-destination");

  await follow("Change");
  await page.getByLabel("Other settings").fill('rate = "9/s"');
  await press("Save and check");
  await see("The check passed");
  await follow("Change");
  await page.getByText("Remove it").click();
  await press("Remove orders/eu");
  await page.waitForURL("/destinations");
  assert.equal(await page.getByText("orders/eu").count(), 0);
}
