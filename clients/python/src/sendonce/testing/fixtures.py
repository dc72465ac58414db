"""pytest loads these by itself. They connect with psycopg, and only for a test that asks for `outbox`."""

import os
from collections.abc import Iterator

import pytest

from . import Destinations, Outbox


@pytest.fixture(scope="session")
def sendonce_url() -> str:
    """The test database. Override this fixture, or set TEST_DATABASE_URL."""
    return os.environ.get("TEST_DATABASE_URL") or pytest.fail("set TEST_DATABASE_URL to a Postgres database for tests")


@pytest.fixture(scope="session")
def sendonce_destinations() -> Destinations:
    """Override this fixture with the names that the app sends to."""
    return {"mail": "mail", "chat": "chat", "webhook": "webhook", "http": "http"}


@pytest.fixture(scope="session")
def sendonce_installed(sendonce_url: str, sendonce_destinations: Destinations) -> Iterator[Outbox]:
    """Installs the schema once."""
    import psycopg

    with psycopg.connect(sendonce_url, autocommit=True) as db:
        outbox = Outbox(db)
        outbox.install(sendonce_destinations)
        yield outbox


@pytest.fixture
def outbox(sendonce_installed: Outbox) -> Outbox:
    """An empty outbox, which sees what any connection commits."""
    sendonce_installed.reset()
    return sendonce_installed
