// One page in Chromium, and the words in which the checks use it.
//
// With SCREENSHOTS set to a folder, `look` also saves each page: light, dark, in a narrow window and on a phone.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { setTimeout } from "node:timers/promises";
import { chromium } from "playwright-core";

const { CONSOLE_URL = "", TOKENS = "{}", SCREENSHOTS } = process.env;
/** @type {Record<string, string>} */
const tokens = JSON.parse(TOKENS);
const DESK = { width: 1360, height: 860 };
const SMALLER = { narrow: { width: 800, height: 800 }, phone: { width: 390, height: 800 } };

const executablePath = execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" }).trim();
export const browser = await chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] });
export const page = await browser.newPage({ baseURL: CONSOLE_URL, viewport: DESK });
page.setDefaultTimeout(60_000);

/** What went wrong in the browser itself. @type {string[]} */
export const faults = [];
page.on("pageerror", (error) => faults.push(error.message));
page.on("dialog", (dialog) => faults.push(`a script opened a dialog: ${dialog.message()}`));
page.on("console", (line) => {
  // A mail's frame is meant to be refused things, and some checks ask for a refusal.
  const isMeant = line.location().url.includes("/html") || /sandboxed|status of 4\d\d/.test(line.text());
  if (line.type() === "error" && !isMeant) faults.push(line.text());
});

/** @param {string | RegExp} text */
export const see = (text) => page.locator("main").getByText(text).filter({ visible: true }).first().waitFor();
/** @param {string | RegExp} name */
export const button = (name) => page.getByRole("button", { name });
/** @param {string | RegExp} name */
export const press = (name) => button(name).click();

/** Follows a link, and waits until the scripts of its page have run. @param {string | RegExp} name */
export async function follow(name) {
  await Promise.all([page.waitForEvent("load"), page.getByRole("link", { name }).first().click()]);
}

/** @param {string} who */
export async function signIn(who) {
  await page.goto("/login");
  await page.getByLabel("Token").fill(tokens[who] ?? who);
  await Promise.all([page.waitForEvent("load"), press("Sign in")]);
}

/** @param {string} text */
export async function find(text) {
  await page.goto("/");
  await page.getByRole("searchbox").fill(text);
  await Promise.all([page.waitForEvent("load"), page.keyboard.press("Enter")]);
}

/** Calls the API as the app of the tenant initech. @param {string} path @param {object} [body] */
export async function api(path, body) {
  const headers = { authorization: `Bearer ${tokens.app}`, "content-type": "application/json" };
  const reply = await fetch(`${CONSOLE_URL}/v1${path}`, { headers, method: body ? "POST" : "GET", body: JSON.stringify(body) });
  assert(reply.ok, await reply.clone().text());
  return reply.status === 204 ? null : reply.json();
}

/** @param {string} turn @param {string} destination @param {object} message @returns {Promise<string>} its key */
export async function enqueue(turn, destination, message, more = {}) {
  return (await api(`/turns/${turn}/effects`, { effects: [{ slot: "reply", destination, message, ...more }] })).effects[0].key;
}

/** Waits until an effect has these values. @param {string} key @param {Record<string, unknown>} values */
export async function until(key, values) {
  for (const end = Date.now() + 60_000; ; await setTimeout(50)) {
    const effect = await api(`/effects/${key}`);
    if (Object.entries(values).every(([name, value]) => effect[name] === value)) return;
    assert(Date.now() < end, `expected ${JSON.stringify(values)} in ${JSON.stringify(effect)}`);
  }
}

/** The words of usual length that a table has broken over two lines. It runs in the page. */
function brokenWords() {
  const [broken, range] = [/** @type {string[]} */ ([]), document.createRange()];
  for (const cell of document.querySelectorAll("td")) {
    const walker = document.createTreeWalker(cell, NodeFilter.SHOW_TEXT);
    for (let node; (node = walker.nextNode()); ) {
      for (const word of node.textContent?.matchAll(/(?<!\S)[\w@.]{2,20}(?!\S)/g) ?? []) {
        range.setStart(node, word.index);
        range.setEnd(node, word.index + word[0].length);
        if (range.getClientRects().length > 1) broken.push(word[0]);
      }
    }
  }
  return broken;
}

/** Checks that the page fits each size of window, with no word broken. @param {string} name */
export async function look(name) {
  /** @param {string} how */
  const save = (how) => SCREENSHOTS && page.screenshot({ path: `${SCREENSHOTS}/${name}-${how}.png`, fullPage: true });
  await page.waitForLoadState();
  for (const [how, size] of Object.entries({ ...SMALLER, light: DESK })) {
    await page.setViewportSize(size);
    await save(how);
    const width = await page.evaluate(() => document.documentElement.scrollWidth);
    assert(width <= size.width, `${name} is ${width} pixels wide in a window of ${size.width}`);
    assert.deepEqual(await page.evaluate(brokenWords), [], `${name} breaks words at ${size.width} pixels`);
  }
  if (!SCREENSHOTS) return;
  await page.emulateMedia({ colorScheme: "dark" });
  await save("dark");
  await page.emulateMedia({ colorScheme: "light" });
}
