"""Typed messages, options, batches and waiting."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import asyncpg
import pytest
import sendonce
from conftest import Connection, Pool, until, value
from sendonce import Attachment, Chat, DataButton, Effect, HttpCall, Invalid, Json, LinkButton, Mail, Slot, aio
from sendonce.testing import Outbox

CANCEL_ALL = "select count(sendonce.cancel(key)) from sendonce.set_tenant('acme'), sendonce.all_effects"


def test_messages_become_the_json_of_the_manual(outbox: Outbox) -> None:
    file = Attachment(filename="a.bin", content=b"\x00\xff")
    buttons = (LinkButton(text="Open", url="https://acme.example"), DataButton(text="Yes", data="y"))
    sendonce.enqueue_many(
        outbox.db,
        [
            Effect("t", "a", "mail", Mail(to=["ana@example.com"], from_="shop@acme.example", attachments=[file])),
            Effect("t", "b", "chat", Chat(to=7, text="Hi", buttons=buttons, mentions=[1])),
            Effect("t", "c", "chat", Chat(to=7, edit=Slot("b"), text="Ho")),
            Effect("t", "d", "http", HttpCall(path="/tickets", json={"owner": None})),
            Effect("t", "e", "webhook", Json(None)),
        ],
        tenant="acme",
    )
    assert [one.message for one in outbox.enqueued()] == [
        {
            "to": ["ana@example.com"],
            "from": "shop@acme.example",
            "attachments": [{"filename": "a.bin", "content": "AP8="}],
        },
        {
            "to": 7,
            "text": "Hi",
            "buttons": [{"text": "Open", "url": "https://acme.example"}, {"text": "Yes", "data": "y"}],
            "mentions": [1],
        },
        {"to": 7, "edit": {"slot": "b"}, "text": "Ho"},
        {"path": "/tickets", "json": {"owner": None}},
        None,
    ]


def test_a_mistyped_name_fails_the_type_checker_and_the_call(outbox: Outbox) -> None:
    """`mypy --strict` fails on an `ignore` that is not needed."""
    with pytest.raises(TypeError, match="subjcet"):
        Mail(subjcet="Hi")  # type: ignore[call-arg]
    with pytest.raises(TypeError, match="lame"):
        sendonce.enqueue(outbox.db, "t", "s", "webhook", Json(1), lame="a")  # type: ignore[call-arg]
    with pytest.raises(TypeError, match="a message is a Mail"):
        sendonce.enqueue(outbox.db, "t", "s", "mail", {"subjcet": "Hi"})  # type: ignore[arg-type]
    with pytest.raises(ValueError, match="time zone"):
        Effect("t", "s", "webhook", Json(1), send_at=datetime.fromisoformat("2100-01-01"))


def test_a_file_is_any_sort_of_bytes_and_never_a_text(outbox: Outbox) -> None:
    files = [Attachment(content=bytearray(b"hi")), Attachment(content=memoryview(b"hi"))]
    sendonce.enqueue(outbox.db, "t", "s", "mail", Mail(to="ana@example.com", attachments=files), tenant="acme")
    assert outbox.enqueued()[0].message["attachments"] == [{"content": "aGk="}] * 2
    with pytest.raises(TypeError, match="content is bytes"):
        Attachment(content="name")  # type: ignore[arg-type]


def test_every_option_reaches_the_ledger_alone_and_in_a_batch(outbox: Outbox, owner: Connection) -> None:
    options = sendonce.Options(
        lane="ana",
        priority="bulk",
        send_at=datetime(2100, 1, 1, tzinfo=UTC),
        expires_at=datetime(2200, 1, 1, tzinfo=UTC),
        needs_approval=True,
        keep_for=timedelta(seconds=90.5),
        report_to="webhook",
        traceparent="00-trace",
    )
    first = sendonce.enqueue(owner, "t", "a", "webhook", Json(1), tenant="acme", **options)
    sendonce.enqueue_many(owner, [Effect("t", "b", "webhook", Json(1), tenant="acme", **options)])
    stored = """select array_agg(concat_ws('|', lane, bulk, send_at = '2100-01-01Z', expires_at = '2200-01-01Z',
                keep_for, report_to = destination_id, traceparent)) from sendonce.ledger"""
    assert value(owner, stored) == ["ana|t|t|t|00:01:30.5|t|00-trace"] * 2

    sendonce.enqueue(owner, "t", "c", "webhook", Json(1), tenant="acme", after="a")
    sendonce.enqueue_many(owner, [Effect("t", "d", "webhook", Json(1), instead_of="b")], tenant="acme")
    assert [(one.row["after"], one.row["instead_of"]) for one in outbox.enqueued()[2:]] == [("a", None), (None, "b")]
    with owner.transaction():
        sendonce.set_tenant(owner, "acme")
        assert (first.state, sendonce.approve(owner, first.key, by="ana")) == ("awaiting_approval", "pending")
        assert (sendonce.cancel(owner, first.key), sendonce.cancel(owner, uuid4())) == ("cancelled", None)


def test_a_batch_answers_in_order_or_names_the_effect_at_fault(outbox: Outbox) -> None:
    effects = [Effect("t", slot, "webhook", Json(1)) for slot in ("b", "a", "b")]
    with pytest.raises(Invalid, match="slot takes 1 to 255 bytes") as refusal:
        sendonce.enqueue_many(outbox.db, [*effects, Effect("t", "", "webhook", Json(1))], tenant="acme")
    assert (refusal.value.index, outbox.enqueued()) == (3, [])
    answers = sendonce.enqueue_many(outbox.db, effects, tenant="acme")
    assert [answer.outcome for answer in answers] == ["created", "created", "replayed"]
    assert sendonce.enqueue_many(outbox.db, []) == []
    with pytest.raises(Invalid, match="Unicode"):
        sendonce.enqueue(outbox.db, "t", "nul", "webhook", Json("\0"), tenant="acme")


def test_more_threads_wait_than_the_pool_has_connections(outbox: Outbox, pool: Pool, owner: Connection) -> None:
    answers = sendonce.enqueue_many(pool, (Effect("t", str(n), "webhook", Json(n)) for n in range(20)), tenant="acme")
    assert sendonce.wait(pool, answers[0].key, tenant="zeta", timeout=600) is None
    pool.pop_stats()
    with ThreadPoolExecutor(20) as threads:
        waits = threads.map(lambda one: sendonce.wait(pool, one.key, tenant="acme", timeout=600), answers)
        until(lambda: pool.get_stats().get("requests_num", 0) > 25)
        value(owner, CANCEL_ALL)
        assert [one and (one.key, one.state) for one in waits] == [(one.key, "cancelled") for one in answers]


def test_first_looks_share_a_statement_and_a_wrong_tenant_concerns_only_its_own_waiter(
    outbox: Outbox, sendonce_url: str, owner: Connection
) -> None:
    effects = (Effect("t", str(n), "webhook", Json(n)) for n in range(200))
    keys = [answer.key for answer in sendonce.enqueue_many(owner, effects, tenant="acme")]
    value(owner, CANCEL_ALL)
    statements: list[object] = []

    async def count_statements(db: "asyncpg.Connection[asyncpg.Record]") -> None:
        db.add_query_logger(lambda query: statements.append(query) if "sendonce.progress" in query.query else None)

    async def test() -> None:
        async with asyncpg.create_pool(sendonce_url, min_size=1, max_size=1, init=count_statements) as pool:
            stranger, nobody = (asyncio.create_task(aio.wait(pool, keys[0], tenant=name)) for name in ("zeta", None))
            found = await asyncio.gather(*(aio.wait(pool, key, tenant="acme") for key in keys))
            assert [one and one.key for one in found] == keys
            assert await stranger is None
            with pytest.raises(Invalid, match="no tenant is set"):
                await nobody

    asyncio.run(test())
    assert len(statements) == 3


def test_tasks_wait_together_and_outlive_a_lost_connection(
    outbox: Outbox, sendonce_url: str, owner: Connection
) -> None:
    statements: list[object] = []

    async def count_statements(db: "asyncpg.Connection[asyncpg.Record]") -> None:
        db.add_query_logger(lambda query: statements.append(query) if "r.ended" in query.query else None)

    async def test() -> None:
        named = {"application_name": "waiters"}
        pool = asyncpg.create_pool(sendonce_url, min_size=1, max_size=1, init=count_statements, server_settings=named)
        async with pool:
            effects = (Effect("t", str(n), "webhook", Json(n)) for n in range(200))
            keys = [answer.key for answer in await aio.enqueue_many(pool, effects, tenant="acme")]
            waits = asyncio.gather(*(aio.wait(pool, key, tenant="acme", timeout=600) for key in keys))
            await asyncio.to_thread(until, lambda: len(statements) > 3)
            owner.execute("select pg_terminate_backend(pid) from pg_stat_activity where application_name = 'waiters'")
            value(owner, CANCEL_ALL)
            assert {one and one.state for one in await waits} == {"cancelled"}

    asyncio.run(test())
    assert len(statements) < 100
