"""The test kit itself."""

import asyncio

import asyncpg
import pytest
import sendonce
from conftest import Connection, value
from sendonce import Invalid, Json, Mail, Turn, aio
from sendonce.testing import AsyncOutbox, Outbox


def test_a_turn_is_replayed_in_other_words_inside_one_transaction(outbox: Outbox, owner: Connection) -> None:
    outcomes = []

    def handler(turn: Turn[str]) -> None:
        text = f"{turn.input}, wording {turn.attempt}, plan {turn.step('plan', lambda: turn.attempt)}"
        outcomes.append(turn.enqueue("reply", "mail", Mail(to="ana@example.com", text=text)).outcome)

    with owner.transaction(force_rollback=True):
        inside = Outbox(owner)
        for tenant in ["acme"] * 7 + ["zeta"]:
            inside.play(handler, tenant, "t", "Hi")
        assert outcomes == ["created"] + ["differs"] * 6 + ["created"]
        assert [one.message["text"] for one in inside.enqueued(tenant="acme", turn="t")] == ["Hi, wording 1, plan 1"]
    assert outbox.enqueued() == []


def test_the_async_kit_replays_and_resets(outbox: Outbox, sendonce_url: str) -> None:
    async def handler(turn: aio.Turn[None]) -> None:
        await turn.enqueue("reply", "webhook", Json(turn.attempt))

    async def test() -> None:
        async with asyncpg.create_pool(sendonce_url, min_size=1) as pool, pool.acquire() as db, db.transaction():
            inside = AsyncOutbox(db)
            for _ in range(2):
                await inside.play(handler, "acme", "t", None)
            assert [one.message for one in await inside.enqueued()] == [1]
            await inside.reset()
            assert await inside.enqueued() == []

    asyncio.run(test())


def test_install_replaces_destinations_and_a_schema_of_another_version(outbox: Outbox, owner: Connection) -> None:
    with owner.transaction(force_rollback=True):
        inside = Outbox(owner)
        sendonce.enqueue(owner, "t", "s", "webhook", Json(1), tenant="acme")
        inside.install({"mail": "chat"})
        assert len(inside.enqueued()) == 1
        assert value(owner, "select array_agg(name || family) from sendonce.destinations where not removed") == [
            "mailchat"
        ]
        owner.execute("comment on schema sendonce is 'Installed by the test kit of last year'")
        inside.install({})
        assert inside.enqueued() == []


def test_install_refuses_a_database_in_real_use(outbox: Outbox, owner: Connection) -> None:
    with pytest.raises(Invalid, match="holds effects"), owner.transaction(force_rollback=True):
        sendonce.enqueue(owner, "t", "s", "webhook", Json(1), tenant="acme")
        owner.execute("drop schema sendonce_test cascade")
        Outbox(owner).install({})
