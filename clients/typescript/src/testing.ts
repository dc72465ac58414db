// A test kit that needs Postgres and nothing else. Nothing is sent: the tests read what was enqueued.

import { readFile } from "node:fs/promises";

import { type Database, adapt, rows } from "./drivers.js";
import type { State } from "./effects.js";
import { call, sql } from "./sql.js";
import { type Handler, type Run, Turn, begin } from "./turn.js";

/** The names that the app sends to, each with the sort of message that it takes. */
export type Destinations = Record<string, "mail" | "chat" | "webhook" | "http">;

/** An effect that was enqueued: its row of `sendonce.effects`, as JSON and with the names that SQL has. */
export interface Recorded {
  key: string;
  tenant: string;
  turn: string;
  slot: string;
  destination: string;
  message: unknown;
  state: State;
  [column: string]: unknown;
}

/** Drivers take one statement at a time, so a script goes to Postgres as a parameter. */
const RUNNER = sql`do $do$ begin
  perform pg_advisory_xact_lock(hashtext('sendonce_test'));
  create schema if not exists sendonce_test;
  create or replace function sendonce_test.run(script text) returns void language plpgsql as $run$
  begin perform pg_advisory_xact_lock(hashtext('sendonce_test')); execute script; end $run$;
end $do$`;

/** The kit on a connection, transaction or pool of a test database, as the role that may own the schema there. */
export class Outbox {
  readonly #db: Database;

  constructor(db: Database) {
    this.#db = db;
  }

  /** Installs the schema unless it is there, and registers `destinations`. It refuses a database in real use. */
  async install(destinations: Destinations): Promise<void> {
    await adapt(this.#db).execute(RUNNER);
    await this.#call("run", { script: await readFile(new URL("kit.sql", import.meta.url), "utf8") });
    await this.#call("install", { destinations });
  }

  /** Forgets every effect and turn. */
  async reset(): Promise<void> {
    await this.#call("reset");
  }

  /** The effects that this connection can see, oldest first. */
  async enqueued({ tenant, turn }: { tenant?: string; turn?: string } = {}): Promise<Recorded[]> {
    return this.#call("enqueued", { tenant, turn });
  }

  /** Within one test transaction, lets a slot be enqueued again in other words, as a later transaction may. */
  async pretendCommit(): Promise<void> {
    await this.#call("pretend_commit");
  }

  /** Runs a turn's handler on this connection. Calling it again replays the turn, as after a crash. */
  async play<Input>(handler: Handler<Input>, tenant: string, turn: string, input: Input): Promise<void> {
    await this.#call("pretend_crash", { tenant, turn });
    const run = (await begin(this.#db, { tenant, turn, input })) as Run;
    await Turn.play(this.#db, run, handler, new AbortController().signal);
    await this.pretendCommit();
  }

  #call<Row>(name: string, args?: Record<string, unknown>): Promise<Row[]> {
    return rows(this.#db, call(`sendonce_test.${name}`, args));
  }
}
