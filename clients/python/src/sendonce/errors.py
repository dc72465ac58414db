"""What can go wrong, sorted by what the caller would do about it. Any other error is the driver's own."""

import re
from collections.abc import Iterator
from contextlib import contextmanager


class Error(Exception):
    """The database refused a call. Roll the transaction back."""


class Invalid(Error, ValueError):
    """The call was wrong, and would be wrong again: an empty id, an unknown destination, input past a limit."""

    @property
    def index(self) -> int | None:
        """Which effect of a batch is at fault, from 0."""
        place = re.match(r"effects\[(\d+)\]: ", str(self))
        return int(place[1]) if place else None


class Stale(Error):
    """This run no longer holds its turn, which was taken over, set aside or finished."""


@contextmanager
def translated() -> Iterator[None]:
    """Turns a driver's error into one of ours, if it is sendonce's answer."""
    try:
        yield
    except Exception as error:
        # SQLAlchemy and Django wrap the driver's error.
        original: BaseException = error
        while original.__cause__:
            original = original.__cause__
        # psycopg keeps the server's fields in `diag`, and asyncpg on the error itself.
        fields = getattr(original, "diag", original)
        code = getattr(fields, "sqlstate", None) or ""
        message = getattr(fields, "message_primary", None) or getattr(fields, "message", None) or ""
        if code == "SO001":
            raise Stale(message.removeprefix("sendonce: ")) from error
        # Class 22 is data that Postgres itself refuses, such as NUL in JSON.
        if code.startswith("22") or (code == "42501" and message.startswith("sendonce: ")):
            raise Invalid(message.removeprefix("sendonce: ")) from error
        raise
