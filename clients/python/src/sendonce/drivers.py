"""Runs a statement on the app's own connection or pool. No driver is imported unless the app has done so."""

import functools
import inspect
import json
import sys
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeAlias, TypeVar, cast, get_args

from .errors import translated
from .sql import Call, Sql

if TYPE_CHECKING:
    import asyncpg
    import psycopg
    import psycopg_pool
    from django.db.backends.base.base import BaseDatabaseWrapper
    from sqlalchemy import engine, orm
    from sqlalchemy.ext import asyncio as orm_asyncio

P = ParamSpec("P")
T = TypeVar("T")

Pool: TypeAlias = "psycopg_pool.ConnectionPool[Any] | engine.Engine | BaseDatabaseWrapper"
"""Commits each call by itself, and may be used from any thread. For Django it is `django.db.connection`."""
Database: TypeAlias = "Pool | psycopg.Connection[Any] | engine.Connection | orm.Session | orm.scoped_session[Any]"
"""A pool, or a connection or session, whose transaction a call joins."""

AsyncPool: TypeAlias = "psycopg_pool.AsyncConnectionPool[Any] | asyncpg.Pool[Any] | orm_asyncio.AsyncEngine"
AsyncDatabase: TypeAlias = """(
    AsyncPool | psycopg.AsyncConnection[Any] | asyncpg.Connection[Any] | asyncpg.pool.PoolConnectionProxy[Any]
    | orm_asyncio.AsyncConnection | orm_asyncio.AsyncSession | orm_asyncio.async_scoped_session[Any]
)"""

DJANGO = "django.utils.connection.ConnectionProxy"
POOLS = ("psycopg_pool.ConnectionPool", "sqlalchemy.Engine", DJANGO)
ASYNC_POOLS = ("psycopg_pool.AsyncConnectionPool", "asyncpg.Pool", "sqlalchemy.ext.asyncio.AsyncEngine")


def blocking(call: Callable[P, Call[T]]) -> Callable[Concatenate[Database, P], T]:
    """Makes a function that takes a connection and then the call's arguments."""

    def function(db: Database, /, *arguments: P.args, **named: P.kwargs) -> T:
        return run(db, call(*arguments, **named))

    return _documented(function, call)


def awaitable(call: Callable[P, Call[T]]) -> Callable[Concatenate[AsyncDatabase, P], Coroutine[Any, Any, T]]:
    async def function(db: AsyncDatabase, /, *arguments: P.args, **named: P.kwargs) -> T:
        return await run_async(db, call(*arguments, **named))

    return _documented(function, call)


def run(db: Database, call: Call[T]) -> T:
    with translated():
        return call.read(json.loads(execute(db, call.statement())))


async def run_async(db: AsyncDatabase, call: Call[T]) -> T:
    with translated():
        return call.read(json.loads(await execute_async(db, call.statement())))


def execute(db: Any, statement: Sql) -> Any:
    """Gives the statement's one value, if it has one."""
    if is_a(db, "psycopg_pool.ConnectionPool"):
        with db.connection() as connection:
            return execute(connection, statement)
    if is_a(db, "sqlalchemy.Engine"):
        with db.begin() as connection:
            return execute(connection, statement)
    if is_a(db, "psycopg.Connection"):
        with _psycopg_cursor("Cursor", db) as cursor:
            # Not prepared, so that any PgBouncer will do.
            cursor.execute(statement.marked("%s"), statement.values, prepare=False)
            return cursor.fetchone()[0] if cursor.description else None
    if is_a(db, "sqlalchemy.Connection", "sqlalchemy.orm.Session", "sqlalchemy.orm.scoped_session"):
        return _sqlalchemy_value(db.execute(*_for_sqlalchemy(statement)))
    if is_a(db, DJANGO, "django.db.backends.base.base.BaseDatabaseWrapper"):
        with db.cursor() as cursor:
            cursor.execute(statement.marked("%s"), statement.values)
            return cursor.fetchone()[0] if cursor.description else None
    raise TypeError(f"expected a connection of psycopg, SQLAlchemy or Django, not {type(db)}; see also sendonce.aio")


async def execute_async(db: Any, statement: Sql) -> Any:
    if is_a(db, "psycopg_pool.AsyncConnectionPool"):
        async with db.connection() as connection:
            return await execute_async(connection, statement)
    if is_a(db, "sqlalchemy.ext.asyncio.AsyncEngine"):
        async with db.begin() as connection:
            return await execute_async(connection, statement)
    if is_a(db, "psycopg.AsyncConnection"):
        async with _psycopg_cursor("AsyncCursor", db) as cursor:
            await cursor.execute(statement.marked("%s"), statement.values, prepare=False)
            return (await cursor.fetchone())[0] if cursor.description else None
    if is_a(db, "asyncpg.Connection", "asyncpg.Pool"):
        return await db.fetchval(statement.marked("${}"), *statement.values)
    sessions = ("AsyncConnection", "AsyncSession", "async_scoped_session")
    if is_a(db, *(f"sqlalchemy.ext.asyncio.{name}" for name in sessions)):
        return _sqlalchemy_value(await db.execute(*_for_sqlalchemy(statement)))
    raise TypeError(f"expected an async connection of psycopg, asyncpg or SQLAlchemy, not {type(db)}")


def require_pool(db: object, pools: tuple[str, ...]) -> None:
    """Turns and waits work outside the app's transactions, and beside them."""
    if not is_a(db, *pools):
        raise TypeError(f"this needs connections of its own, so pass one of {', '.join(pools)}, not {type(db)}")


def leave_thread(pool: Any) -> None:
    """Django opens a connection for each thread, and leaves closing it to the thread."""
    if is_a(pool, DJANGO):
        pool.close()


def is_a(value: object, *classes: str) -> bool:
    places = (name.rpartition(".") for name in classes)
    return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for module, _, name in places)


def _documented(function: T, call: Callable[..., object]) -> T:
    """Has `help` show the call's name, text and arguments, after the connection."""
    signature = inspect.signature(call)
    db = inspect.Parameter("db", inspect.Parameter.POSITIONAL_ONLY)
    [answer] = get_args(signature.return_annotation)
    vars(function)["__signature__"] = inspect.Signature([db, *signature.parameters.values()], return_annotation=answer)
    functools.update_wrapper(cast(Any, function), call)
    return function


def _psycopg_cursor(kind: str, db: Any) -> Any:
    """A plain cursor, whatever the connection's factories make."""
    psycopg = sys.modules["psycopg"]
    return getattr(psycopg, kind)(db, row_factory=psycopg.rows.tuple_row)


def _for_sqlalchemy(statement: Sql) -> tuple[Any, dict[str, str]]:
    values = {f"v{number + 1}": value for number, value in enumerate(statement.values)}
    return sys.modules["sqlalchemy"].text(statement.marked(":v{}")), values


def _sqlalchemy_value(result: Any) -> Any:
    return result.scalar_one() if result.returns_rows else None
