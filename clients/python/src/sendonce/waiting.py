"""Waiting for effects to end. One statement asks for all who wait on a pool, so they hold no connection."""

import asyncio
import concurrent.futures
import logging
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from uuid import UUID

from .calls import State
from .drivers import ASYNC_POOLS, POOLS, AsyncPool, Pool, leave_thread, require_pool, run, run_async
from .sql import Call, Sql, parameter, sql

log = logging.getLogger("sendonce")

# In seconds. The pause between looks is an eighth of how long the newest waiter has waited, within these.
SHORTEST_PAUSE, LONGEST_PAUSE = 0.005, 0.5
# A slow look is followed by a pause this many times as long, of at most a second.
REST = 4


@dataclass(frozen=True)
class Progress:
    """Where an effect stood when a wait was over."""

    key: UUID
    state: State
    ended: bool
    """False if the time ran out first. An effect that is in doubt has ended."""
    receipt: Any
    """What the provider answered, such as the `status` and `body` of an `http` call."""
    error: str | None


Future = TypeVar("Future", concurrent.futures.Future[Progress], asyncio.Future[Progress])


def progress(wanted: list[tuple[UUID, str | None]], *, only_ended: bool) -> Call[list[Progress]]:
    keys, tenants = [str(key) for key, _ in wanted], [tenant for _, tenant in wanted]
    source = sql(
        "sendonce.progress(cast(array(select jsonb_array_elements_text({})) as uuid[]),"
        " array(select jsonb_array_elements_text({})))",
        parameter(keys, "jsonb"),
        parameter(tenants, "jsonb"),
    )
    condition = Sql("r.ended" if only_ended else "true")
    return Call(source, lambda rows: [Progress(**row | {"key": UUID(row["key"])}) for row in rows], condition)


class Waiters(Generic[Future]):
    """Who waits on one pool, and when to look next."""

    def __init__(self) -> None:
        self.waiting: dict[Future, tuple[UUID, str | None]] = {}
        self.newest = self.looked = self.rested = time.monotonic()

    def add(self, future: Future, key: UUID, tenant: str | None) -> None:
        self.waiting[future] = key, tenant
        self.newest = time.monotonic()

    def pause(self) -> float:
        """How long it is until the next look."""
        pause = min(max((self.looked - self.newest) / 8, SHORTEST_PAUSE), LONGEST_PAUSE)
        return max(self.looked + pause, self.rested) - time.monotonic()

    def look(self) -> Call[list[Progress]]:
        return progress(list(self.waiting.values()), only_ended=True)

    def answer(self, ended: list[Progress], began: float) -> None:
        self.looked = time.monotonic()
        self.rested = self.looked + min((self.looked - began) * REST, 1)
        by_key = {one.key: one for one in ended}
        for future, (key, _) in self.waiting.items():
            if key in by_key and not future.done():
                future.set_result(by_key[key])


# By the pool's identity, for as long as its thread or task runs.
_threads: dict[int, Waiters[concurrent.futures.Future[Progress]]] = {}
_tasks: dict[int, tuple[Waiters[asyncio.Future[Progress]], asyncio.Event, asyncio.Task[None]]] = {}
_arrival = threading.Condition()
# By the pool's identity and the tenant, until the statement is made.
_looks: dict[tuple[int, str], tuple[list[UUID], asyncio.Task[dict[UUID, Progress]]]] = {}


def wait(pool: Pool, key: UUID | str, *, tenant: str | None = None, timeout: float = 30) -> Progress | None:
    """Returns when the effect has ended, or after `timeout` seconds.

    Gives None if the tenant has no such key, as is the case until the transaction that enqueues it has committed.
    """
    require_pool(pool, POOLS)
    look = progress([(UUID(str(key)), tenant)], only_ended=False)
    first = next(iter(run(pool, look)), None)
    if first is None or first.ended:
        return first
    future = concurrent.futures.Future[Progress]()
    with _arrival:
        if id(pool) not in _threads:
            _threads[id(pool)] = Waiters()
            threading.Thread(target=_watch, args=(pool,), name="sendonce wait", daemon=True).start()
        waiters = _threads[id(pool)]
        waiters.add(future, first.key, tenant)
        _arrival.notify_all()
    try:
        with suppress(TimeoutError):
            return future.result(min(timeout, threading.TIMEOUT_MAX))
    finally:
        with _arrival:
            del waiters.waiting[future]
    return run(pool, look)[0]


def _watch(pool: Pool) -> None:
    while True:
        with _arrival:
            waiters = _threads[id(pool)]
            while (pause := waiters.pause()) > 0:
                _arrival.wait(pause)
            if not waiters.waiting:
                del _threads[id(pool)]
                break
            look = waiters.look()
        began, ended = time.monotonic(), []
        try:
            ended = run(pool, look)
        except Exception:
            log.debug("cannot look at the effects that are waited for", exc_info=True)
            leave_thread(pool)
        with _arrival:
            waiters.answer(ended, began)
    leave_thread(pool)


async def wait_async(
    pool: AsyncPool, key: UUID | str, *, tenant: str | None = None, timeout: float = 30
) -> Progress | None:
    """Returns when the effect has ended, or after `timeout` seconds.

    Gives None if the tenant has no such key, as is the case until the transaction that enqueues it has committed.
    """
    require_pool(pool, ASYNC_POOLS)
    first = await _look_async(pool, UUID(str(key)), tenant)
    if first is None or first.ended:
        return first
    if id(pool) not in _tasks:
        task = asyncio.create_task(_watch_async(pool))
        _tasks[id(pool)] = Waiters(), asyncio.Event(), task
    waiters, arrival, _ = _tasks[id(pool)]
    future = asyncio.Future[Progress]()
    waiters.add(future, first.key, tenant)
    arrival.set()
    try:
        with suppress(TimeoutError):
            return await asyncio.wait_for(future, timeout)
    finally:
        del waiters.waiting[future]
    return await _look_async(pool, first.key, tenant)


async def _look_async(pool: AsyncPool, key: UUID, tenant: str | None) -> Progress | None:
    """Tasks that name the same tenant at the same moment share a statement."""
    # The pool may then take the tenant from the caller's context.
    if tenant is None:
        return next(iter(await run_async(pool, progress([(key, None)], only_ended=False))), None)
    group = id(pool), tenant

    async def look() -> dict[UUID, Progress]:
        await asyncio.sleep(0)
        keys, _ = _looks.pop(group)
        found = await run_async(pool, progress([(key, tenant) for key in keys], only_ended=False))
        return {one.key: one for one in found}

    if group not in _looks or _looks[group][1].done():
        _looks[group] = [], asyncio.create_task(look())
    keys, task = _looks[group]
    keys.append(key)
    return (await asyncio.shield(task)).get(key)


async def _watch_async(pool: AsyncPool) -> None:
    waiters, arrival, _ = _tasks[id(pool)]
    try:
        while waiters.waiting:
            if (pause := waiters.pause()) > 0:
                arrival.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(arrival.wait(), pause)
                continue
            began, ended = time.monotonic(), []
            try:
                ended = await run_async(pool, waiters.look())
            except Exception:
                log.debug("cannot look at the effects that are waited for", exc_info=True)
            waiters.answer(ended, began)
    finally:
        del _tasks[id(pool)]
