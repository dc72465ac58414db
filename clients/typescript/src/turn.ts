// One run of a turn, as its handler sees it.

import { type Database, row, rows } from "./drivers.js";
import { type Draft, type Drafted, type Effect, type Enqueued, draftArguments, effectArguments } from "./effects.js";
import { type Sql, after, call, interval, parameter, sql } from "./sql.js";

export type Status = "started" | "running" | "finished" | "set_aside";
export type Handler<Input> = (turn: Turn<Input>) => Promise<unknown>;

export interface Limits {
  /** How long a crash goes unnoticed. A minute by default. */
  leaseMs?: number;
  /** The turn is set aside after this many runs. 5 by default. */
  maxAttempts?: number;
}

/** A row of `recover_turns`. */
export interface Run {
  tenant: string;
  turn: string;
  input: unknown;
  token: string;
  attempt: number;
}

/** Gives the run, or why there is none. */
export async function begin(
  db: Database,
  { tenant, turn, input = null }: { tenant: string; turn: string; input: unknown },
  { leaseMs, maxAttempts }: Limits = {},
): Promise<Run | Status> {
  const args = { tenant, turn, input, lease: interval(leaseMs), max_attempts: maxAttempts };
  const { status, token } = await row<{ status: Status; token: string }>(db, call("sendonce.begin_turn", args));
  if (status !== "started") return status;
  // A turn that was taken over keeps its first input, so even whoever began it must ask.
  const source = sql`(select tenant, turn, input, attempt from sendonce.turns where turn = ${parameter(turn)})`;
  return { ...(await row<Run>(db, source, after(call("sendonce.set_tenant", { tenant })))), token };
}

export function renewal({ tenant, turn, token }: Run): Sql {
  return call("sendonce.renew_turn", { tenant, turn, token });
}

/** Its calls throw `StaleError` once another run has taken over. */
// eslint-disable-next-line @typescript-eslint/no-unnecessary-type-parameters -- `Turns` ties it to what `run` takes.
export class Turn<Input = unknown> {
  readonly tenant: string;
  readonly name: string;
  /** What the turn was first begun with, as it comes back from JSON. */
  readonly input: Input;
  /** Which run this is. The first is 1. */
  readonly attempt: number;
  /** Aborts when a renewal finds that this run was superseded. Pass it on, to stop costly work early. */
  readonly signal: AbortSignal;
  readonly #pool: Database;
  readonly #token: string;
  /** Makes a call fail if this run was superseded. */
  readonly #held: Sql;
  #isFinished = false;

  private constructor(pool: Database, run: Run, signal: AbortSignal) {
    this.tenant = run.tenant;
    this.name = run.turn;
    this.input = run.input as Input;
    this.attempt = run.attempt;
    this.signal = signal;
    this.#pool = pool;
    this.#token = run.token;
    this.#held = after(renewal(run));
  }

  /** @internal Runs the handler, and finishes the turn unless that did. */
  static async play<Input>(pool: Database, run: Run, handler: Handler<Input>, signal: AbortSignal): Promise<void> {
    const turn = new Turn<Input>(pool, run, signal);
    await handler(turn);
    if (!turn.#isFinished) await turn.finish(pool);
  }

  /**
   * Gives what an earlier run remembered under `name`. Failing that, does `work` and remembers its result.
   * The result must suit JSON, and is given as it comes back from there, on the first run too.
   */
  async step<T>(name: string, work: () => T | Promise<T>): Promise<T> {
    const args = { ...this.#names(), name };
    const found = await rows<T>(this.#pool, call("sendonce.recall", args), sql`${this.#held} and r is not null`);
    if (found.length > 0) return found[0] as T;
    return row(this.#pool, call("sendonce.remember", { ...args, value: (await work()) ?? null }));
  }

  /** Shows the whole text so far. `enqueue` of the same slot gives the final text. */
  async stream(draft: Omit<Draft, "tenant" | "turn">): Promise<Drafted> {
    const source = call("sendonce.stream", draftArguments({ ...draft, ...this.#names() }));
    return (await row<{ outcome: Drafted }>(this.#pool, source, this.#held)).outcome;
  }

  /** Commits an effect of this turn at once. With `db`, it joins that transaction, which `finish` should end. */
  async enqueue(effect: Omit<Effect, "tenant" | "turn">, db?: Database): Promise<Enqueued> {
    const source = call("sendonce.enqueue", effectArguments({ ...effect, ...this.#names() }));
    return db ? row(db, source) : row(this.#pool, source, this.#held);
  }

  /**
   * Ends the turn with the transaction that holds its writes, so that a stale run keeps none of them.
   * A handler that has no writes need not call it: the turn ends when the handler returns.
   */
  async finish(db: Database): Promise<void> {
    this.#isFinished = true;
    await row(db, call("sendonce.finish_turn", { ...this.#names(), token: this.#token }));
  }

  #names(): { tenant: string; turn: string } {
    return { tenant: this.tenant, turn: this.name };
  }
}
