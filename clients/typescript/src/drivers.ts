// Runs a statement on the app's own connection or pool. The types describe only what is used, so no driver is imported.

import { translated } from "./errors.js";
import { type Sql, numbered, sql } from "./sql.js";

/** A client or a pool of pg. */
interface Pg {
  query(text: string, values: string[]): Promise<{ rows: object[] }>;
}

/** The `sql` of postgres.js, or that of one of its transactions. */
interface PostgresJs {
  unsafe(text: string, values: string[]): PromiseLike<readonly object[]>;
}

/** A way to run statements. For a driver that has no adapter here, write one. */
export interface Adapter {
  /** The driver's own object, by which two adapters of one pool are known to be the same. */
  source: object;
  /** Whether each statement commits by itself, on whichever connection is free. */
  isPool: boolean;
  execute(statement: Sql): PromiseLike<readonly object[]>;
}

/** A transaction or a connection, whose transaction a call joins; or a pool, on which each call commits by itself. */
export type Database = Pg | PostgresJs | Adapter;

/** Takes a Prisma client, or the `tx` of `$transaction`. */
export function fromPrisma(db: { $queryRawUnsafe(text: string, ...values: string[]): PromiseLike<unknown> }): Adapter {
  const execute = async (statement: Sql) =>
    (await db.$queryRawUnsafe(numbered(statement), ...statement.values)) as object[];
  return { source: db, isPool: "$connect" in db, execute };
}

/** Takes a Drizzle database or transaction, and the `sql` of "drizzle-orm". */
export function fromDrizzle<Query>(
  db: { execute(query: NoInfer<Query>): PromiseLike<unknown> },
  tag: (texts: TemplateStringsArray, ...values: string[]) => Query,
): Adapter {
  const execute = async ({ texts, values }: Sql) => {
    const result = (await db.execute(tag(Object.assign([...texts], { raw: texts }), ...values))) as Rows;
    return "rows" in result ? result.rows : result;
  };
  return { source: db, isPool: !("rollback" in db), execute };
}

/** Drizzle answers as its driver does. */
type Rows = object[] | { rows: object[] };

/** Takes a Knex instance or transaction. */
export function fromKnex(db: { raw(text: string, values: string[]): unknown; isTransaction?: boolean }): Adapter {
  const execute = async ({ texts, values }: Sql) =>
    ((await db.raw(texts.join("?"), values)) as { rows: object[] }).rows;
  return { source: db, isPool: !db.isTransaction, execute };
}

export function adapt(db: Database): Adapter {
  if ("isPool" in db) return db;
  if ("unsafe" in db) {
    return {
      source: db,
      isPool: "end" in db,
      execute: (statement) => db.unsafe(numbered(statement), statement.values),
    };
  }
  if (typeof db.query !== "function") {
    throw new TypeError("expected a connection of pg or postgres.js, or fromPrisma, fromDrizzle or fromKnex of one");
  }
  const execute = async (statement: Sql) => (await db.query(numbered(statement), statement.values)).rows;
  return { source: db, isPool: "totalCount" in db, execute };
}

/** Turns and waits work outside the app's transactions, and beside them. */
export function pooled(db: Database): Adapter {
  const adapter = adapt(db);
  if (!adapter.isPool) throw new TypeError("this needs connections of its own, so pass a pool and not a transaction");
  return adapter;
}

/** Gives the rows of `source` that meet `condition`, in which a row is called `r`. */
export async function rows<Row>(db: Database, source: Sql, condition = sql`true`): Promise<Row[]> {
  const statement = sql`select cast(coalesce(json_agg(r), '[]') as text) from ${source} r where ${condition}`;
  try {
    const [answer = {}] = await adapt(db).execute(statement);
    return JSON.parse(String(Object.values(answer)[0])) as Row[];
  } catch (error) {
    throw translated(error);
  }
}

/** The same for a source that has exactly one row. */
export async function row<Row>(db: Database, source: Sql, condition?: Sql): Promise<Row> {
  return (await rows<Row>(db, source, condition))[0] as Row;
}
