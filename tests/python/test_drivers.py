"""Every driver: a call joins the app's transaction, errors are told apart, and its pool serves turns and waits."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager, contextmanager
from urllib.parse import urlsplit

import asyncpg
import django
import psycopg
import pytest
import sendonce
import sqlalchemy
from django.conf import settings
from django.db import connection, transaction
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool, ConnectionPool
from sendonce import Invalid, Json, aio
from sendonce.drivers import AsyncDatabase, AsyncPool, Database, Pool
from sendonce.testing import AsyncOutbox, Outbox
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import sessionmaker

Driver = tuple[Pool, Callable[[], AbstractContextManager[Database]]]
AsyncDriver = tuple[AsyncPool, Callable[[], AbstractAsyncContextManager[AsyncDatabase]]]

# Holds every driver's placeholder, which must stay text.
TRICKY = "100%s {} $1 :v1 ? ' \\ é😀"


def with_psycopg(url: str) -> Iterator[Driver]:
    with ConnectionPool(url, min_size=1, max_size=3, kwargs={"row_factory": dict_row}) as pool:
        yield pool, pool.connection


def with_sqlalchemy(url: str) -> Iterator[Driver]:
    engine = sqlalchemy.create_engine(url.replace("postgres:", "postgresql+psycopg:"))
    yield engine, sessionmaker(engine).begin
    engine.dispose()


def with_django(url: str) -> Iterator[Driver]:
    @contextmanager
    def atomic() -> Iterator[Database]:
        with transaction.atomic():
            yield connection

    parts = urlsplit(url)
    database = {"HOST": parts.hostname, "PORT": parts.port, "USER": parts.username, "NAME": parts.path[1:]}
    settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", **database}})
    django.setup()
    yield connection, atomic
    connection.close()


async def with_async_psycopg(url: str) -> AsyncIterator[AsyncDriver]:
    async with AsyncConnectionPool(url, min_size=1, max_size=3, open=False) as pool:
        yield pool, pool.connection


async def with_asyncpg(url: str) -> AsyncIterator[AsyncDriver]:
    @asynccontextmanager
    async def begin() -> AsyncIterator[AsyncDatabase]:
        async with pool.acquire() as db, db.transaction():
            yield db

    async with asyncpg.create_pool(url, min_size=1, max_size=3) as pool:
        yield pool, begin


async def with_async_sqlalchemy(url: str) -> AsyncIterator[AsyncDriver]:
    engine = create_async_engine(url.replace("postgres:", "postgresql+asyncpg:"))
    yield engine, async_sessionmaker(engine).begin
    await engine.dispose()


@pytest.mark.parametrize("driver", [with_psycopg, with_sqlalchemy, with_django])
def test_blocking(driver: Callable[[str], Iterator[Driver]], outbox: Outbox, sendonce_url: str) -> None:
    with contextmanager(driver)(sendonce_url) as (pool, begin):
        Outbox(pool).install({"mail": "mail", "chat": "chat", "webhook": "webhook", "http": "http"})
        with pytest.raises(Invalid, match=r'^unknown destination "nowhere"$'), begin() as db:
            sendonce.enqueue(db, "t", "rolled back", "webhook", Json(1), tenant="acme")
            sendonce.enqueue(db, "t", "wrong", "nowhere", Json(1), tenant="acme")
        with begin() as db:
            sendonce.set_tenant(db, "acme")
            key = sendonce.enqueue(db, "t", TRICKY, "webhook", Json(TRICKY)).key
            assert outbox.enqueued() == []
        assert [(one.key, one.slot, one.message) for one in outbox.enqueued()] == [(key, TRICKY, TRICKY)]

        def handler(turn: sendonce.Turn[str]) -> None:
            early = sendonce.wait(pool, key, tenant="acme", timeout=0.05)
            assert early and not early.ended
            with begin() as db:
                turn.finish(db)
            with pytest.raises(sendonce.Stale, match="has finished"):
                turn.enqueue("late", "webhook", Json(1))

        assert [sendonce.Turns(pool, handler).run("acme", "t", "hi") for _ in range(2)] == ["started", "finished"]


@pytest.mark.parametrize("driver", [with_async_psycopg, with_asyncpg, with_async_sqlalchemy])
def test_async(driver: Callable[[str], AsyncIterator[AsyncDriver]], outbox: Outbox, sendonce_url: str) -> None:
    async def test() -> None:
        async with asynccontextmanager(driver)(sendonce_url) as (pool, begin):
            await AsyncOutbox(pool).install({"mail": "mail", "chat": "chat", "webhook": "webhook", "http": "http"})
            with pytest.raises(Invalid, match=r'^unknown destination "nowhere"$'):
                async with begin() as db:
                    await aio.enqueue(db, "t", "rolled back", "webhook", Json(1), tenant="acme")
                    await aio.enqueue(db, "t", "wrong", "nowhere", Json(1), tenant="acme")
            async with begin() as db:
                key = (await aio.enqueue(db, "t", TRICKY, "webhook", Json(TRICKY), tenant="acme")).key
                assert outbox.enqueued() == []
            assert [(one.key, one.slot, one.message) for one in outbox.enqueued()] == [(key, TRICKY, TRICKY)]

            async def handler(turn: aio.Turn[str]) -> None:
                early = await aio.wait(pool, key, tenant="acme", timeout=0.05)
                assert early and not early.ended
                async with begin() as db:
                    await turn.finish(db)
                with pytest.raises(sendonce.Stale, match="has finished"):
                    await turn.enqueue("late", "webhook", Json(1))

            turns = aio.Turns(pool, handler)
            assert [await turns.run("acme", "t", "hi") for _ in range(2)] == ["started", "finished"]

    asyncio.run(test())


def test_other_errors_stay_the_drivers_own_and_a_wrong_connection_is_named(sendonce_url: str, outbox: Outbox) -> None:
    with psycopg.connect(sendonce_url) as db:
        db.read_only = True
        with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
            sendonce.enqueue(db, "t", "s", "webhook", Json(1), tenant="acme")
        with pytest.raises(TypeError, match="needs connections of its own"):
            sendonce.Turns(db, print)  # type: ignore[arg-type]
    with pytest.raises(TypeError, match="expected a connection"):
        sendonce.set_tenant(sendonce_url, "acme")  # type: ignore[arg-type]
