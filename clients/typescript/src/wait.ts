// Waiting for effects to end. One statement asks for all who wait on a pool, so they hold no connection.

import { type Adapter, type Database, pooled, rows } from "./drivers.js";
import type { State } from "./effects.js";
import { parameter, sql } from "./sql.js";

/** The pause between looks is an eighth of how long the newest waiter has waited, within these. */
const SHORTEST_PAUSE_MS = 5;
const LONGEST_PAUSE_MS = 500;
/** A slow look is followed by a pause this many times as long, of at most a second. */
const REST = 4;
/** Node takes a longer delay for 1 ms. */
const LONGEST_TIMER_MS = 2 ** 31 - 1;
/** A key as Postgres writes it. */
const KEY = /^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$/;

/** Where an effect stood when a wait was over. */
export interface Progress {
  key: string;
  state: State;
  /** False if the time ran out first. An effect that is in doubt has ended. */
  ended: boolean;
  /** What the provider answered, such as the `status` and `body` of an `http` call. */
  receipt: Record<string, unknown> | null;
  error: string | null;
}

interface Wanted {
  key: string;
  tenant: string | undefined;
}

const watchers = new WeakMap<object, Watcher>();

/**
 * Returns when the effect has ended, or after `timeoutMs`, which is 30 seconds by default.
 * Gives null if the tenant has no such key, as is the case until the transaction that enqueues it has committed.
 */
export async function wait(
  pool: Database,
  key: string,
  { tenant, timeoutMs = 30_000 }: { tenant?: string; timeoutMs?: number } = {},
): Promise<Progress | null> {
  const db = pooled(pool);
  const watcher = watchers.get(db.source) ?? new Watcher(db);
  watchers.set(db.source, watcher);
  const first = await watcher.find(db, { key, tenant });
  if (!first || first.ended) return first;
  const wanted = { key: first.key, tenant };
  return (await watcher.ending(wanted, timeoutMs)) ?? watcher.find(db, wanted);
}

function progress(db: Adapter, wanted: Wanted[], condition = sql`r.ended`): Promise<Progress[]> {
  const list = (values: unknown[]) => sql`array(select jsonb_array_elements_text(${parameter(values, "jsonb")}))`;
  const [keys, tenants] = [list(wanted.map((one) => one.key)), list(wanted.map((one) => one.tenant))];
  return rows(db, sql`sendonce.progress(cast(${keys} as uuid[]), ${tenants})`, condition);
}

/** Who waits on one pool, and when to look next. */
class Watcher {
  readonly #db: Adapter;
  readonly #waiting = new Map<Wanted, (ended?: Progress) => void>();
  /** By tenant, until the statement is made. */
  readonly #finding = new Map<Wanted["tenant"], { all: Wanted[]; found: Promise<Map<string, Progress>> }>();
  #newest = 0;
  #looked = 0;
  #rested = 0;
  #isLooking = false;
  #timer: NodeJS.Timeout | undefined;

  constructor(db: Adapter) {
    this.#db = db;
  }

  /** Those who name the same tenant at the same moment share a statement. */
  async find(db: Adapter, wanted: Wanted): Promise<Progress | null> {
    // The pool may take a missing tenant from the caller's context, and a bad key would fail the others' statement.
    if (!wanted.tenant || !KEY.test(wanted.key)) return (await progress(db, [wanted], sql`true`))[0] ?? null;
    let shared = this.#finding.get(wanted.tenant);
    if (!shared) {
      const all: Wanted[] = [];
      const found = Promise.resolve().then(async () => {
        this.#finding.delete(wanted.tenant);
        return new Map((await progress(db, all, sql`true`)).map((one) => [one.key, one]));
      });
      this.#finding.set(wanted.tenant, (shared = { all, found }));
    }
    shared.all.push(wanted);
    return (await shared.found).get(wanted.key) ?? null;
  }

  /** Gives nothing if the time runs out. */
  ending(wanted: Wanted, timeoutMs: number): Promise<Progress | undefined> {
    return new Promise((resolve) => {
      const answer = (ended?: Progress) => {
        clearTimeout(timeout);
        this.#waiting.delete(wanted);
        resolve(ended);
      };
      const timeout = setTimeout(answer, Math.min(timeoutMs, LONGEST_TIMER_MS));
      this.#waiting.set(wanted, answer);
      this.#newest = performance.now();
      this.#schedule();
    });
  }

  #schedule(): void {
    clearTimeout(this.#timer);
    if (this.#isLooking || this.#waiting.size === 0) return;
    const pause = Math.min(Math.max((this.#looked - this.#newest) / 8, SHORTEST_PAUSE_MS), LONGEST_PAUSE_MS);
    const left = Math.max(this.#looked + pause, this.#rested) - performance.now();
    // A timer would be put off for as long as new waiters keep coming.
    if (left <= 0) void this.#look();
    else this.#timer = setTimeout(() => void this.#look(), left).unref();
  }

  async #look(): Promise<void> {
    if (this.#waiting.size === 0) return;
    const began = performance.now();
    this.#isLooking = true;
    // A look that fails costs nobody their wait: the next one may succeed.
    const found = await progress(this.#db, [...this.#waiting.keys()]).catch(() => []);
    const ended = new Map(found.map((one) => [one.key, one]));
    for (const [{ key }, answer] of this.#waiting) {
      if (ended.has(key)) answer(ended.get(key));
    }
    this.#isLooking = false;
    this.#looked = performance.now();
    this.#rested = this.#looked + Math.min((this.#looked - began) * REST, 1000);
    this.#schedule();
  }
}
