// Sends each mail, chat message and webhook once, from your own Postgres transaction.

export { type Adapter, type Database, fromDrizzle, fromKnex, fromPrisma } from "./drivers.js";
export type { Draft, Drafted, Effect, Enqueued, State } from "./effects.js";
export { approve, cancel, enqueue, enqueueMany, setTenant, stream } from "./effects.js";
export { InvalidError, StaleError } from "./errors.js";
export type { Attachment, Button, Chat, HttpCall, Id, Mail, Message, Slot } from "./messages.js";
export { chat, httpCall, json, mail } from "./messages.js";
export type { Sql } from "./sql.js";
export type { Handler, Limits, Status, Turn } from "./turn.js";
export { type RecoverOptions, Turns, type TurnsOptions } from "./turns.js";
export { type Progress, wait } from "./wait.js";
