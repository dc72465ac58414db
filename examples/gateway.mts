// An agent gateway that streams its answer, can be killed in mid-turn, and still answers each question once.
//
//     export DATABASE_URL=postgres://...     # a role with `sendonce grant ROLE --recover`
//     npx tsx gateway.mts acme turn-42 7 "Where is my parcel?"   # tenant, turn, chat and question; kill it as it works
//     npx tsx gateway.mts                                        # recovers the turn, once its lease has run out
//
// It needs pg, the package in clients/typescript, and a chat destination called `bot`.

import { setTimeout as sleep } from "node:timers/promises";
import pg from "pg";
import { type Turn, Turns, chat } from "sendonce";

/** The whole turn. A recovered run does it again, but finds the step done and edits the same message. */
async function answer(turn: Turn<{ to: string; question: string }>): Promise<void> {
  const parcel = await turn.step("lookup", lookUpParcel);
  const reply = (text: string) => ({ slot: "reply", destination: "bot", message: chat({ to: turn.input.to, text }) });
  let text = "";
  for await (const words of model(parcel, turn.attempt)) {
    text += words;
    await turn.stream(reply(text));
  }
  await turn.enqueue(reply(text));
}

function lookUpParcel(): string {
  console.log("calling a costly tool");
  return "arrives today.";
}

/** Stands in for a language model, which is slow and words its answer anew each time. */
async function* model(fact: string, attempt: number): AsyncGenerator<string> {
  for (const words of [attempt === 1 ? "Your parcel " : "Good news: it ", fact]) {
    yield words;
    await sleep(1000 * Number(process.env.MODEL_SECONDS ?? 3));
  }
}

const pool = new pg.Pool({ connectionString: process.env.DATABASE_URL });
const turns = new Turns(pool, answer, { leaseMs: 1000 * Number(process.env.LEASE_SECONDS ?? 10) });
const [tenant, turn, to, question] = process.argv.slice(2);
if (tenant && turn && to && question) {
  console.log(await turns.run(tenant, turn, { to, question }));
} else if (tenant) {
  console.error("give a tenant, a turn, a chat and a question, or nothing to recover");
  process.exitCode = 2;
} else {
  // A real gateway calls `turns.keepRecovering()` beside its server.
  console.log(`recovered ${String(await turns.recover())}`);
}
await pool.end();
