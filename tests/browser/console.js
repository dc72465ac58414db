// Uses the console in one Chromium, as four people would. tests/it/console_browser.rs sets the scene and runs this.

import assert from "node:assert/strict";
import { approver } from "./approver.js";
import { browser, faults, page } from "./browser.js";
import { engineer } from "./engineer.js";
import { operator } from "./operator.js";
import { support } from "./support.js";

try {
  for (const person of [operator, approver, support, engineer]) {
    await person();
    console.log(`${person.name} is done`);
  }
} catch (error) {
  console.error(`At ${page.url()}:\n${await page.locator("body").innerText()}`);
  throw error;
} finally {
  await browser.close();
}
assert.deepEqual(faults, []);
