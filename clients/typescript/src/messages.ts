// Typed messages. A mistyped field fails the compiler and the first test; the values are checked when sent.

import { renamed } from "./fields.js";

/** What an effect carries. Make one with `mail`, `chat`, `httpCall` or `json`. */
export class Message {
  readonly #value: unknown;

  constructor(value: unknown) {
    this.#value = value;
  }

  toJSON(): unknown {
    return this.#value;
  }
}

/** A file in a mail or a chat message, from its plain bytes. */
export interface Attachment {
  content: Uint8Array;
  filename?: string;
  contentType?: string;
  /** Shows the file within a mail's `html`, where `cid:ID` refers to it. */
  contentId?: string;
}

/** For `smtp` and `resend`. An address may have a name: `Ana <ana@example.com>`. */
export interface Mail {
  to?: string | readonly string[];
  cc?: string | readonly string[];
  bcc?: string | readonly string[];
  replyTo?: string | readonly string[];
  /** One that the destination's `allow_from` permits. */
  from?: string;
  subject?: string;
  text?: string;
  html?: string;
  headers?: Record<string, string>;
  attachments?: readonly Attachment[];
}

/** A provider's id of a chat, a message or a person. Give a long number, such as Discord's, as a string. */
export type Id = string | number;

/** Refers to the chat message of an effect that was enqueued earlier, in this turn unless `turn` is given. */
export interface Slot {
  slot: string;
  turn?: string;
}

/** A link, or a button whose click brings `data` back to the app. */
export type Button = { text: string; url: string; data?: never } | { text: string; data: string; url?: never };

/** For the chat kinds. A long text is sent in pieces. */
export interface Chat {
  /** The chat, channel, room or number. It may be left out if another field is a `Slot`. */
  to?: Id;
  text?: string;
  format?: "plain" | "markdown";
  thread?: Id | Slot;
  replyTo?: Id | Slot;
  /** Gives that message this text, instead of posting a new one. */
  edit?: Id | Slot;
  delete?: Id | Slot;
  attachments?: readonly Attachment[];
  buttons?: readonly Button[];
  /** The people whom `<@ID>` in the text may notify. */
  mentions?: readonly Id[];
  /** For `whatsapp`: an approved template, as the Cloud API takes it. */
  template?: Record<string, unknown>;
}

/** For `http`. It takes at most one of `json`, `form` and `body`. */
export interface HttpCall {
  method?: string;
  path?: string;
  query?: Record<string, unknown>;
  headers?: Record<string, string>;
  json?: unknown;
  form?: Record<string, unknown>;
  body?: string;
}

export function mail(message: Mail): Message {
  const content = ["subject", "text", "html", "headers", "attachments"] as const;
  const fields = renamed(message, "to", "cc", "bcc", "replyTo", "from", ...content);
  return new Message({ ...fields, attachments: message.attachments?.map(attachment) });
}

export function chat(message: Chat): Message {
  const content = ["text", "format", "attachments", "buttons", "mentions", "template"] as const;
  const fields = renamed(message, "to", "thread", "replyTo", "edit", "delete", ...content);
  return new Message({ ...fields, attachments: message.attachments?.map(attachment) });
}

export function httpCall(message: HttpCall): Message {
  return new Message(renamed(message, "method", "path", "query", "headers", "json", "form", "body"));
}

/** Any JSON, as it is: the body of a `webhook`, or a message for a kind of your own. */
export function json(value: unknown): Message {
  return new Message(value);
}

function attachment(file: Attachment): object {
  const fields = renamed(file, "content", "filename", "contentType", "contentId");
  return { ...fields, content: Buffer.from(file.content).toString("base64") };
}
