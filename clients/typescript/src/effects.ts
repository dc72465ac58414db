// The SQL functions for effects, with their arguments and answers.

import { type Database, row, rows } from "./drivers.js";
import { renamed } from "./fields.js";
import { Message } from "./messages.js";
import { call, interval } from "./sql.js";

export type State =
  "awaiting_approval" | "pending" | "sending" | "sent" | "in_doubt" | "failed" | "cancelled" | "expired" | "dismissed";

/** The arguments of `stream`. */
export interface Draft {
  /** The unit of the app's work that may be replayed. */
  turn: string;
  /** Names this effect within its turn. */
  slot: string;
  destination: string;
  message: Message;
  /** Needed only if the transaction has no tenant. */
  tenant?: string;
  /** Effects in one lane go one after another. */
  lane?: string;
}

/** The arguments of `enqueue`. */
export interface Effect extends Draft {
  priority?: "normal" | "bulk";
  sendAt?: Date;
  expiresAt?: Date;
  needsApproval?: boolean;
  /** How long the message is kept after the effect ends. */
  keepForMs?: number;
  /** A webhook destination that is told how the effect ended. */
  reportTo?: string;
  traceparent?: string;
  /** Goes once this slot of its turn is sent. */
  after?: string;
  /** Goes only if this slot of its turn reached nobody. */
  insteadOf?: string;
}

export interface Enqueued {
  key: string;
  /** Only `created` leads to a send. After `differs`, the first message stands. */
  outcome: "created" | "replayed" | "differs";
  /** That of the first effect under this key. */
  state: State;
}

export type Drafted = "drafted" | "final" | "skipped";

/** Enqueues one effect, which exists if and only if the transaction commits. */
export async function enqueue(db: Database, effect: Effect): Promise<Enqueued> {
  return row(db, call("sendonce.enqueue", effectArguments(effect)));
}

/** Enqueues all of `effects` or none, and answers in their order. */
export async function enqueueMany(
  db: Database,
  effects: Iterable<Effect>,
  { tenant }: { tenant?: string } = {},
): Promise<Enqueued[]> {
  return rows(db, call("sendonce.enqueue_many", { effects: Array.from(effects, effectArguments), tenant }));
}

/** Shows the whole text so far, once this call has committed. `enqueue` of the same slot gives the final text. */
export async function stream(db: Database, draft: Draft): Promise<Drafted> {
  return (await row<{ outcome: Drafted }>(db, call("sendonce.stream", draftArguments(draft)))).outcome;
}

/** Makes the transaction act for one tenant, until it ends. */
export async function setTenant(db: Database, tenant: string): Promise<void> {
  await row(db, call("sendonce.set_tenant", { tenant }));
}

/** Cancels one of the current tenant's effects unless it is too late. Gives its state, or null if there is none. */
export async function cancel(db: Database, key: string, { by }: { by?: string } = {}): Promise<State | null> {
  return row(db, call("sendonce.cancel", { key, by }));
}

/** Lets one of the current tenant's effects go. Gives its state, or null if there is none. */
export async function approve(db: Database, key: string, { by }: { by?: string } = {}): Promise<State | null> {
  return row(db, call("sendonce.approve", { key, by }));
}

export function draftArguments(draft: Draft): Record<string, unknown> {
  if (!(draft.message instanceof Message)) throw new TypeError("make a message with mail, chat, httpCall or json");
  return renamed(draft, "turn", "slot", "destination", "message", "tenant", "lane");
}

export function effectArguments(effect: Effect): Record<string, unknown> {
  const { sendAt, expiresAt, keepForMs, priority, needsApproval, reportTo, traceparent, after, insteadOf, ...draft } =
    effect;
  return {
    ...draftArguments(draft),
    priority,
    send_at: sendAt?.toISOString(),
    expires_at: expiresAt?.toISOString(),
    needs_approval: needsApproval,
    keep_for: interval(keepForMs),
    report_to: reportTo,
    traceparent,
    after,
    instead_of: insteadOf,
  };
}
