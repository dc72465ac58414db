// Every driver: a call joins the app's transaction, errors are told apart, and its pool serves turns and waits.

import assert from "node:assert/strict";
import { test } from "node:test";
import { PrismaPg } from "@prisma/adapter-pg";
import { PrismaClient } from "@prisma/client";
import { sql } from "drizzle-orm";
import { drizzle } from "drizzle-orm/node-postgres";
import { drizzle as drizzleOnPostgresJs } from "drizzle-orm/postgres-js";
import knex from "knex";
import postgres from "postgres";
import { type Database, InvalidError, StaleError, Turns, enqueue, json, setTenant, wait } from "sendonce";
import { fromDrizzle, fromKnex, fromPrisma } from "sendonce";
import { Outbox } from "sendonce/testing";

import { destinations, outbox, pool, transaction, url } from "./rig.js";

interface Driver {
  db: Database;
  begin: (work: (tx: Database) => Promise<void>) => Promise<unknown>;
  end?: () => Promise<void>;
}

const drivers: Record<string, () => Driver> = {
  pg: () => ({ db: pool, begin: transaction }),
  "postgres.js": () => {
    const db = postgres(url, { transform: postgres.camel, onnotice: () => undefined });
    return { db, begin: (work) => db.begin(work), end: () => db.end() };
  },
  "Drizzle on pg": () => {
    const db = drizzle(pool);
    return { db: fromDrizzle(db, sql), begin: (work) => db.transaction((tx) => work(fromDrizzle(tx, sql))) };
  },
  "Drizzle on postgres.js": () => {
    const db = drizzleOnPostgresJs(postgres(url, { onnotice: () => undefined }));
    const begin: Driver["begin"] = (work) => db.transaction((tx) => work(fromDrizzle(tx, sql)));
    return { db: fromDrizzle(db, sql), begin, end: () => db.$client.end() };
  },
  Knex: () => {
    const db = knex({ client: "pg", connection: url });
    return { db: fromKnex(db), begin: (work) => db.transaction((tx) => work(fromKnex(tx))), end: () => db.destroy() };
  },
  Prisma: () => {
    const db = new PrismaClient({ adapter: new PrismaPg({ connectionString: url }) });
    const patient = { maxWait: 60_000, timeout: 60_000 };
    const begin: Driver["begin"] = (work) => db.$transaction((tx) => work(fromPrisma(tx)), patient);
    return { db: fromPrisma(db), begin, end: () => db.$disconnect() };
  },
};

/** Holds every driver's placeholder, which must stay text. */
const TRICKY = "100%s $1 :v1 ? ' \\ é😀";

for (const [name, open] of Object.entries(drivers)) {
  test(name, async (context) => {
    const { db, begin, end } = open();
    context.after(() => end?.());
    await new Outbox(db).install(destinations);
    const effect = { turn: "t", slot: TRICKY, destination: "webhook", message: json(TRICKY) };

    const refused = begin(async (tx) => {
      await enqueue(tx, { ...effect, tenant: "acme", slot: "rolled back" });
      await enqueue(tx, { ...effect, tenant: "acme", destination: "nowhere" });
    });
    await assert.rejects(refused, new InvalidError('unknown destination "nowhere"'));
    let key = "";
    await begin(async (tx) => {
      await setTenant(tx, "acme");
      ({ key } = await enqueue(tx, effect));
      assert.deepEqual(await outbox.enqueued(), []);
      await assert.rejects(wait(tx, key), /pass a pool/);
    });
    const stored = (await outbox.enqueued()).map((one) => [one.key, one.slot, one.message]);
    assert.deepEqual(stored, [[key, TRICKY, TRICKY]]);

    const turns = new Turns(db, async (turn) => {
      assert.equal((await wait(db, key, { tenant: "acme", timeoutMs: 50 }))?.ended, false);
      await begin((tx) => turn.finish(tx));
      await assert.rejects(turn.enqueue({ slot: "late", destination: "webhook", message: json(1) }), StaleError);
    });
    assert.deepEqual([await turns.run("acme", "t", "hi"), await turns.run("acme", "t", "hi")], ["started", "finished"]);
  });
}

test("other errors stay the driver's own, and a wrong connection is named", async () => {
  const readOnly = transaction(async (db) => {
    await db.query("set transaction read only");
    await enqueue(db, { tenant: "acme", turn: "t", slot: "s", destination: "webhook", message: json(1) });
  });
  await assert.rejects(readOnly, { code: "25006" });
  // @ts-expect-error It needs its adapter.
  await assert.rejects(setTenant(drizzle(pool), "acme"), /fromDrizzle/);
});
