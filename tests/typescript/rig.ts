// The tests of the TypeScript package. tests/it/clients.rs runs them on an empty database, against the packed package.

import assert from "node:assert/strict";
import { after, beforeEach } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import pg from "pg";
import { type Destinations, Outbox } from "sendonce/testing";

export const url = process.env.TEST_DATABASE_URL ?? assert.fail("set TEST_DATABASE_URL");
export const destinations: Destinations = { mail: "mail", chat: "chat", webhook: "webhook", http: "http" };
export const pool = new pg.Pool({ connectionString: url, max: 4 });
export const outbox = new Outbox(pool);

await outbox.install(destinations);
beforeEach(() => outbox.reset());
after(() => pool.end());

export async function value(query: string): Promise<unknown> {
  return (await pool.query<unknown[]>({ text: query, rowMode: "array" })).rows[0]?.[0];
}

export async function until(condition: () => unknown): Promise<void> {
  const deadline = performance.now() + 60_000;
  while (!(await condition())) {
    assert.ok(performance.now() < deadline, `timed out waiting for ${condition.toString()}`);
    await sleep(10);
  }
}

/** Runs `work` in a transaction of pg, which ends with `ending` unless it throws. */
export async function transaction(work: (db: pg.PoolClient) => Promise<void>, ending = "commit"): Promise<void> {
  const db = await pool.connect();
  try {
    await db.query("begin");
    await work(db);
    await db.query(ending);
  } catch (error) {
    await db.query("rollback");
    throw error;
  } finally {
    db.release();
  }
}
