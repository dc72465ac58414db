// Typed messages, options, batches and waiting.

import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { test } from "node:test";
import { type Adapter, type Effect, type Message, approve, cancel, enqueue, enqueueMany, setTenant } from "sendonce";
import { chat, httpCall, json, mail, stream, wait } from "sendonce";

import { outbox, pool, transaction, until, value } from "./rig.js";

function effect(slot: string, destination = "webhook", message: Message = json(1)): Effect {
  return { tenant: "acme", turn: "t", slot, destination, message };
}

test("messages become the JSON of the manual", async () => {
  const file = { filename: "a.bin", contentType: "a/b", content: new Uint8Array([0, 255]) };
  const buttons = [{ text: "Yes", data: "y" }];
  await enqueueMany(pool, [
    effect("a", "mail", mail({ to: ["ana@example.com"], replyTo: "help@acme.example", attachments: [file] })),
    effect("b", "chat", chat({ to: 7, text: "Hi", buttons, mentions: [1] })),
    effect("c", "chat", chat({ to: 7, edit: { slot: "b" }, text: "Ho" })),
    effect("d", "http", httpCall({ path: "/tickets", json: { ownerId: null } })),
    effect("e", "webhook", json(null)),
  ]);
  const attachments = [{ filename: "a.bin", content_type: "a/b", content: "AP8=" }];
  assert.deepEqual(
    (await outbox.enqueued()).map((one) => one.message),
    [
      { to: ["ana@example.com"], reply_to: "help@acme.example", attachments },
      { to: 7, text: "Hi", buttons, mentions: [1] },
      { to: 7, edit: { slot: "b" }, text: "Ho" },
      { path: "/tickets", json: { ownerId: null } },
      null,
    ],
  );
});

test("a mistyped name fails the compiler and the call", async () => {
  // @ts-expect-error No such field.
  assert.throws(() => mail({ subjcet: "Hi" }), /unknown field "subjcet"/);
  // @ts-expect-error No such option.
  await assert.rejects(enqueue(pool, { ...effect("s"), lame: "a" }), /unknown field "lame"/);
  // @ts-expect-error Not a typed message.
  await assert.rejects(enqueue(pool, effect("s", "mail", { subjcet: "Hi" })), /make a message with mail/);
});

test("every option reaches the ledger, alone and in a batch", async () => {
  const options = {
    lane: "ana",
    priority: "bulk",
    sendAt: new Date("2100-01-01"),
    expiresAt: new Date("2200-01-01"),
    needsApproval: true,
    keepForMs: 90_500,
    reportTo: "webhook",
    traceparent: "00-trace",
  } as const;
  const first = await enqueue(pool, { ...effect("a"), ...options });
  await enqueueMany(pool, [{ ...effect("b"), ...options }]);
  const stored = `select array_agg(concat_ws('|', lane, bulk, send_at = '2100-01-01Z', expires_at = '2200-01-01Z',
                  keep_for, report_to = destination_id, traceparent)) from sendonce.ledger`;
  assert.deepEqual(await value(stored), Array(2).fill("ana|t|t|t|00:01:30.5|t|00-trace"));

  await enqueue(pool, { ...effect("c"), after: "a" });
  await enqueueMany(pool, [{ ...effect("d"), insteadOf: "b" }]);
  const [, , c, d] = await outbox.enqueued();
  assert.deepEqual([c.after, d.instead_of], ["a", "b"]);
  await transaction(async (db) => {
    await setTenant(db, "acme");
    assert.deepEqual([first.state, await approve(db, first.key, { by: "ana" })], ["awaiting_approval", "pending"]);
    assert.deepEqual([await cancel(db, first.key), await cancel(db, randomUUID())], ["cancelled", null]);
  });
});

test("a batch answers in order, or names the effect at fault", async () => {
  const effects = ["b", "a", "b"].map((slot) => effect(slot));
  await assert.rejects(enqueueMany(pool, [...effects, effect("")]), { name: "InvalidError", index: 3 });
  const outcomes = (await enqueueMany(pool, effects)).map((answer) => answer.outcome);
  assert.deepEqual(outcomes, ["created", "created", "replayed"]);
  assert.deepEqual(await enqueueMany(pool, []), []);
});

test("a stream ends with its final text", async () => {
  const reply = effect("reply", "chat", chat({ to: 7, text: "Hi" }));
  const outcomes = [await stream(pool, reply), (await enqueue(pool, reply)).outcome, await stream(pool, reply)];
  assert.deepEqual(outcomes, ["drafted", "created", "final"]);
});

/** The pool under a name of its own, which shows each statement to `see` before it runs. */
function watchedPool(see: (text: string) => void): Adapter {
  return {
    source: {},
    isPool: true,
    async execute({ texts, values }) {
      const text = texts.reduce((before, after, index) => `${before}$${String(index)}${after}`);
      see(text);
      return (await pool.query<object>(text, values)).rows;
    },
  };
}

test("waiters share their statements, and outlive one that fails", async () => {
  let looks = 0;
  const counted = watchedPool((text) => {
    if (text.includes("r.ended") && ++looks === 2) throw new Error("the connection was lost");
  });
  const answers = await enqueueMany(
    pool,
    Array.from({ length: 200 }, (_, n) => effect(String(n))),
  );
  assert.equal(await wait(pool, answers[0].key, { tenant: "zeta", timeoutMs: Infinity }), null);
  const waits = Promise.all(answers.map(({ key }) => wait(counted, key, { tenant: "acme", timeoutMs: Infinity })));
  await until(() => looks > 3);
  await value("select count(sendonce.cancel(key)) from sendonce.set_tenant('acme'), sendonce.all_effects");
  assert.deepEqual(
    (await waits).map((one) => [one?.key, one?.state]),
    answers.map(({ key }) => [key, "cancelled"]),
  );
  assert.ok(looks < 100, `${String(looks)} looks`);
});

test("first looks share a statement, and a wrong tenant or key concerns only its own waiter", async () => {
  let statements = 0;
  const counted = watchedPool(() => statements++);
  const effects = Array.from({ length: 200 }, (_, n) => effect(String(n)));
  const keys = (await enqueueMany(pool, effects)).map(({ key }) => key);
  await value("select count(sendonce.cancel(key)) from sendonce.set_tenant('acme'), sendonce.all_effects");
  const look = async (key: string, tenant?: string) => (await wait(counted, key, { tenant }))?.key ?? null;
  const odd = [look(keys[0], "zeta"), look(keys[0]), look("x", "acme"), look(keys[0].toUpperCase(), "acme")];
  const [found, others] = await Promise.all([
    Promise.all(keys.map((key) => look(key, "acme"))),
    Promise.all(odd.map((one) => one.catch(() => "refused"))),
  ]);
  assert.deepEqual([found, others, statements], [keys, [null, "refused", "refused", keys[0]], 5]);
});
