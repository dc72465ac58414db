"""The calls of `sendonce` for asyncio, on a connection of psycopg, asyncpg or SQLAlchemy."""

from . import calls
from .drivers import awaitable
from .turns_async import Turn, Turns
from .waiting import wait_async as wait

enqueue = awaitable(calls.enqueue)
enqueue_many = awaitable(calls.enqueue_many)
stream = awaitable(calls.stream)
set_tenant = awaitable(calls.set_tenant)
cancel = awaitable(calls.cancel)
approve = awaitable(calls.approve)

__all__ = ["Turn", "Turns", "approve", "cancel", "enqueue", "enqueue_many", "set_tenant", "stream", "wait"]
