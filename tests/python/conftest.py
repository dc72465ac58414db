"""The tests of the Python package. tests/it/clients.rs runs them on an empty database, against the built wheel."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import psycopg
import pytest
from psycopg_pool import ConnectionPool

Connection = psycopg.Connection[Any]
Pool = ConnectionPool[Any]


@pytest.fixture
def pool(sendonce_url: str) -> Iterator[Pool]:
    with ConnectionPool(sendonce_url, min_size=1, max_size=4) as pool:
        yield pool


@pytest.fixture
def owner(sendonce_url: str) -> Iterator[Connection]:
    with psycopg.connect(sendonce_url, autocommit=True) as connection:
        yield connection


def value(db: Connection, query: str) -> Any:
    return db.execute(query).fetchall()[0][0]


def until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
