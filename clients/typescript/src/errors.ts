// What can go wrong, sorted by what the caller would do about it. Any other error is the driver's own.

/** The call was wrong, and would be wrong again: an empty id, an unknown destination, input past a limit. */
export class InvalidError extends Error {
  override name = "InvalidError";

  /** Which effect of a batch is at fault, from 0. */
  get index(): number | undefined {
    const place = /^effects\[(\d+)\]: /.exec(this.message);
    return place ? Number(place[1]) : undefined;
  }
}

/** This run no longer holds its turn, which was taken over, set aside or finished. */
export class StaleError extends Error {
  override name = "StaleError";
}

interface DriverError {
  code?: unknown;
  message?: unknown;
  cause?: DriverError;
  meta?: { driverAdapterError?: { cause?: { originalCode?: string; originalMessage?: string } } };
}

/** Turns a driver's error into one of ours, if it is sendonce's answer. */
export function translated(error: unknown): unknown {
  // Drizzle and Prisma wrap the server's error, and Knex puts the statement before its message.
  const outer = error as DriverError | undefined;
  const prisma = outer?.meta?.driverAdapterError?.cause;
  const server = prisma ? { code: prisma.originalCode, message: prisma.originalMessage } : (outer?.cause ?? outer);
  const [code, message] = [String(server?.code), String(server?.message)];
  const reason = /sendonce: (.*)/s.exec(message)?.[1];
  if (code === "SO001") return new StaleError(reason, { cause: error });
  // Class 22 is data that Postgres itself refuses, such as NUL in JSON.
  if (code.startsWith("22") || (code === "42501" && reason))
    return new InvalidError(reason ?? message, { cause: error });
  return error;
}
