"""A test kit that needs Postgres and nothing else. Nothing is sent: the tests read what was enqueued."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, Literal
from uuid import UUID

from .. import turn_calls, turns, turns_async
from ..calls import State
from ..drivers import AsyncDatabase, Database, execute, execute_async, run, run_async
from ..sql import Call, Sql, function
from ..turn_calls import Input

__all__ = ["AsyncOutbox", "Destinations", "Outbox", "Recorded"]

Destinations = Mapping[str, Literal["mail", "chat", "webhook", "http"]]
"""The names that the app sends to, each with the sort of message that it takes."""

# Drivers take one statement at a time, so a script goes to Postgres as a parameter.
_RUNNER = Sql("""do $do$ begin
    perform pg_advisory_xact_lock(hashtext('sendonce_test'));
    create schema if not exists sendonce_test;
    create or replace function sendonce_test.run(script text) returns void language plpgsql as $run$
    begin perform pg_advisory_xact_lock(hashtext('sendonce_test')); execute script; end $run$;
end $do$""")


@dataclass(frozen=True)
class Recorded:
    """An effect that was enqueued."""

    key: UUID
    tenant: str
    turn: str
    slot: str
    destination: str
    message: Any
    """As JSON."""
    state: State
    row: dict[str, Any]
    """Every column of `sendonce.effects`, as JSON."""


class Outbox:
    """The kit on a connection or pool of a test database, as the role that may own the schema there."""

    def __init__(self, db: Database) -> None:
        self.db = db

    def install(self, destinations: Destinations) -> None:
        """Installs the schema unless it is there, and registers `destinations`. It refuses a database in real use."""
        execute(self.db, _RUNNER)
        for call in _installation(destinations):
            run(self.db, call)

    def reset(self) -> None:
        """Forgets every effect and turn."""
        run(self.db, _kit("reset"))

    def enqueued(self, *, tenant: str | None = None, turn: str | None = None) -> list[Recorded]:
        """The effects that this connection can see, oldest first."""
        return run(self.db, _enqueued(tenant, turn))

    def pretend_commit(self) -> None:
        """Within one test transaction, lets a slot be enqueued again in other words, as a later transaction may."""
        run(self.db, _kit("pretend_commit"))

    def play(self, handler: Callable[[turns.Turn[Input]], object], tenant: str, turn: str, input: Input) -> None:
        """Runs a turn's handler on this connection. Calling it again replays the turn, as after a crash."""
        run(self.db, _kit("pretend_crash", tenant=tenant, turn=turn))
        _, token = run(self.db, turn_calls.begin(tenant, turn, input, None, None))
        turns.Turn[Input](self.db, run(self.db, turn_calls.describe(tenant, turn, token)))._play(handler)
        self.pretend_commit()


class AsyncOutbox:
    """`Outbox` with `await`."""

    def __init__(self, db: AsyncDatabase) -> None:
        self.db = db

    async def install(self, destinations: Destinations) -> None:
        await execute_async(self.db, _RUNNER)
        for call in _installation(destinations):
            await run_async(self.db, call)

    async def reset(self) -> None:
        await run_async(self.db, _kit("reset"))

    async def enqueued(self, *, tenant: str | None = None, turn: str | None = None) -> list[Recorded]:
        return await run_async(self.db, _enqueued(tenant, turn))

    async def pretend_commit(self) -> None:
        await run_async(self.db, _kit("pretend_commit"))

    async def play(
        self, handler: Callable[[turns_async.Turn[Input]], Awaitable[object]], tenant: str, turn: str, input: Input
    ) -> None:
        await run_async(self.db, _kit("pretend_crash", tenant=tenant, turn=turn))
        _, token = await run_async(self.db, turn_calls.begin(tenant, turn, input, None, None))
        held = await run_async(self.db, turn_calls.describe(tenant, turn, token))
        await turns_async.Turn[Input](self.db, held)._play(handler)
        await self.pretend_commit()


def _kit(name: str, **arguments: object) -> Call[None]:
    return Call(function(f"sendonce_test.{name}", **arguments), lambda _: None)


def _installation(destinations: Destinations) -> list[Call[None]]:
    script = files(__name__).joinpath("kit.sql").read_text(encoding="utf-8")
    return [_kit("run", script=script), _kit("install", destinations=dict(destinations))]


def _enqueued(tenant: str | None, turn: str | None) -> Call[list[Recorded]]:
    def read(row: dict[str, Any]) -> Recorded:
        named = {name: row[name] for name in ("tenant", "turn", "slot", "destination", "message", "state")}
        return Recorded(key=UUID(row["key"]), row=row, **named)

    return Call(function("sendonce_test.enqueued", tenant=tenant, turn=turn), lambda rows: list(map(read, rows)))
