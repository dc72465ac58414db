"""The SQL functions, with their arguments and answers. `sendonce` and `sendonce.aio` run them on a connection."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, Literal, TypedDict, Unpack
from uuid import UUID

from .messages import Chat, Message, to_json
from .sql import Call, as_text, function

State = Literal[
    "awaiting_approval", "pending", "sending", "sent", "in_doubt", "failed", "cancelled", "expired", "dismissed"
]


class Options(TypedDict, total=False):
    """The optional arguments of `enqueue`, but for the tenant."""

    lane: str | None
    priority: Literal["normal", "bulk"] | None
    send_at: datetime | None
    expires_at: datetime | None
    needs_approval: bool | None
    keep_for: timedelta | None
    report_to: str | None
    traceparent: str | None
    after: str | None
    instead_of: str | None


class Effect:
    """The arguments of `enqueue`, as one of a batch."""

    def __init__(
        self,
        turn: str,
        slot: str,
        destination: str,
        message: Message,
        *,
        tenant: str | None = None,
        **options: Unpack[Options],
    ) -> None:
        if unknown := options.keys() - Options.__optional_keys__:
            raise TypeError(f"unknown option {min(unknown)!r}")
        given = {"turn": turn, "slot": slot, "destination": destination, "tenant": tenant, **options}
        self.arguments: dict[str, Any] = {name: as_text(value) for name, value in given.items() if value is not None}
        self.arguments["message"] = to_json(message)


@dataclass(frozen=True)
class Enqueued:
    key: UUID
    outcome: Literal["created", "replayed", "differs"]
    """Only `created` leads to a send. After `differs`, the first message stands."""
    state: State
    """That of the first effect under this key."""


Drafted = Literal["drafted", "final", "skipped"]


def enqueue(
    turn: str, slot: str, destination: str, message: Message, *, tenant: str | None = None, **options: Unpack[Options]
) -> Call[Enqueued]:
    """Enqueues one effect, which exists if and only if the transaction commits."""
    effect = Effect(turn, slot, destination, message, tenant=tenant, **options)
    return Call(function("sendonce.enqueue", **effect.arguments), lambda rows: _enqueued(rows)[0])


def enqueue_many(effects: Iterable[Effect], *, tenant: str | None = None) -> Call[list[Enqueued]]:
    """Enqueues all of `effects` or none, and answers in their order."""
    batch = [effect.arguments for effect in effects]
    return Call(function("sendonce.enqueue_many", effects=batch, tenant=tenant), _enqueued)


def stream(
    turn: str, slot: str, destination: str, message: Chat, *, tenant: str | None = None, lane: str | None = None
) -> Call[Drafted]:
    """Shows the whole text so far, once this call has committed. `enqueue` of the same slot gives the final text."""
    draft = Effect(turn, slot, destination, message, tenant=tenant, lane=lane)
    return Call(function("sendonce.stream", **draft.arguments), lambda rows: rows[0]["outcome"])


def set_tenant(tenant: str) -> Call[None]:
    """Makes the transaction act for one tenant, until it ends."""
    return Call(function("sendonce.set_tenant", tenant=tenant), lambda _: None)


def cancel(key: UUID | str, *, by: str | None = None) -> Call[State | None]:
    """Cancels one of the current tenant's effects unless it is too late. Gives its state, or None if there is none."""
    return Call(function("sendonce.cancel", key=key, by=by), lambda rows: rows[0])


def approve(key: UUID | str, *, by: str | None = None) -> Call[State | None]:
    """Lets one of the current tenant's effects go. Gives its state, or None if there is none."""
    return Call(function("sendonce.approve", key=key, by=by), lambda rows: rows[0])


def _enqueued(rows: list[Any]) -> list[Enqueued]:
    return [Enqueued(UUID(row["key"]), row["outcome"], row["state"]) for row in rows]
