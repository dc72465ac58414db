"""Typed messages. A mistyped field fails the type checker and the first test; the values are checked when sent."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal

Bytes = bytes | bytearray | memoryview


@dataclass(frozen=True, kw_only=True)
class Attachment:
    """A file in a mail or a chat message, from its plain bytes."""

    content: Bytes
    filename: str | None = None
    content_type: str | None = None
    content_id: str | None = None
    """Shows the file within a mail's `html`, where `cid:ID` refers to it."""

    def __post_init__(self) -> None:
        # A text would be taken for base64, and arrive as other bytes.
        if not isinstance(self.content, Bytes):
            raise TypeError(f"an attachment's content is bytes, not {type(self.content)}")


@dataclass(frozen=True, kw_only=True)
class Mail:
    """For `smtp` and `resend`. An address may have a name: `Ana <ana@example.com>`."""

    to: str | Sequence[str] | None = None
    cc: str | Sequence[str] | None = None
    bcc: str | Sequence[str] | None = None
    reply_to: str | Sequence[str] | None = None
    from_: str | None = None
    """One that the destination's `allow_from` permits."""
    subject: str | None = None
    text: str | None = None
    html: str | None = None
    headers: Mapping[str, str] | None = None
    attachments: Sequence[Attachment] | None = None


@dataclass(frozen=True)
class Slot:
    """Refers to the chat message of an effect that was enqueued earlier, in this turn unless `turn` is given."""

    slot: str
    turn: str | None = None


Id = str | int
"""A provider's id of a chat, a message or a person."""


@dataclass(frozen=True, kw_only=True)
class LinkButton:
    text: str
    url: str


@dataclass(frozen=True, kw_only=True)
class DataButton:
    """A button whose click brings `data` back to the app."""

    text: str
    data: str


@dataclass(frozen=True, kw_only=True)
class Chat:
    """For the chat kinds. A long text is sent in pieces."""

    to: Id | None = None
    """The chat, channel, room or number. It may be left out if another field is a `Slot`."""
    text: str | None = None
    format: Literal["plain", "markdown"] | None = None
    thread: Id | Slot | None = None
    reply_to: Id | Slot | None = None
    edit: Id | Slot | None = None
    """Gives that message this text, instead of posting a new one."""
    delete: Id | Slot | None = None
    attachments: Sequence[Attachment] | None = None
    buttons: Sequence[LinkButton | DataButton] | None = None
    mentions: Sequence[Id] | None = None
    """The people whom `<@ID>` in the text may notify."""
    template: Mapping[str, Any] | None = None
    """For `whatsapp`: an approved template, as the Cloud API takes it."""


@dataclass(frozen=True, kw_only=True)
class HttpCall:
    """For `http`. It takes at most one of `json`, `form` and `body`."""

    method: str | None = None
    path: str | None = None
    query: Mapping[str, Any] | None = None
    headers: Mapping[str, str] | None = None
    json: Any = None
    form: Mapping[str, Any] | None = None
    body: str | None = None


@dataclass(frozen=True)
class Json:
    """Any JSON, as it is: the body of a `webhook`, or a message for a kind of your own."""

    value: Any


Message = Mail | Chat | HttpCall | Json


def to_json(message: Message) -> Any:
    """The message as `json.dumps` takes it."""
    if not isinstance(message, Message):
        raise TypeError(f"a message is a Mail, Chat or HttpCall, or Json(...) for a webhook, not {type(message)}")
    return message.value if isinstance(message, Json) else _plain(message)


def _plain(value: Any) -> Any:
    if isinstance(value, Mail | Chat | HttpCall | Attachment | Slot | LinkButton | DataButton):
        given = ((field.name.removesuffix("_"), getattr(value, field.name)) for field in fields(value))
        return {name: _plain(item) for name, item in given if item is not None}
    if isinstance(value, Bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [_plain(item) for item in value]
    return value
