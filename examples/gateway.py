"""An agent gateway that streams its answer, can be killed in mid-turn, and still answers each question once.

    export DATABASE_URL=postgres://...     # a role with `sendonce grant ROLE --recover`
    python gateway.py acme turn-42 7 "Where is my parcel?"      # tenant, turn, chat and question; kill it as it works
    python gateway.py                                           # recovers the turn, once its lease has run out

It needs the package in clients/python with its extra `psycopg`, and a chat destination called `bot`.
"""

import os
import sys
import time
from collections.abc import Iterator
from datetime import timedelta

from psycopg_pool import ConnectionPool
from sendonce import Chat, Turn, Turns


def answer(turn: Turn[dict[str, str]]) -> None:
    """The whole turn. A recovered run does it again, but finds the step done and edits the same message."""
    parcel = turn.step("lookup", look_up_parcel)
    text = ""
    for words in model(parcel, turn.attempt):
        text += words
        turn.stream("reply", "bot", Chat(to=turn.input["chat"], text=text))
    turn.enqueue("reply", "bot", Chat(to=turn.input["chat"], text=text))


def look_up_parcel() -> str:
    print("calling a costly tool", flush=True)
    return "arrives today."


def model(fact: str, attempt: int) -> Iterator[str]:
    """Stands in for a language model, which is slow and words its answer anew each time."""
    for words in ("Your parcel " if attempt == 1 else "Good news: it ", fact):
        yield words
        time.sleep(float(os.environ.get("MODEL_SECONDS", "3")))


with ConnectionPool(os.environ["DATABASE_URL"]) as pool:
    turns = Turns(pool, answer, lease=timedelta(seconds=float(os.environ.get("LEASE_SECONDS", "10"))))
    match sys.argv[1:]:
        case [tenant, turn, chat, question]:
            print(turns.run(tenant, turn, {"chat": chat, "question": question}))
        case []:
            # A real gateway serves its requests inside `with turns.recovering():`.
            print("recovered", turns.recover())
        case _:
            sys.exit(__doc__)
