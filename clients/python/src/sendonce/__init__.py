"""Sends each mail, chat message and webhook once, from your own Postgres transaction.

    with connection.transaction():
        connection.execute("insert into orders values (7)")
        receipt = sendonce.Mail(to="ana@example.com", subject="Thank you", text="It is on its way.")
        sendonce.enqueue(connection, "order-7", "receipt", "mail", receipt, tenant="acme")

Each function takes a connection of psycopg, SQLAlchemy or Django first. `sendonce.aio` has the same for asyncio.
"""

from . import aio, calls
from .calls import Effect, Enqueued, Options, State
from .drivers import blocking
from .errors import Error, Invalid, Stale
from .messages import Attachment, Chat, DataButton, HttpCall, Json, LinkButton, Mail, Message, Slot
from .turns import Turn, Turns
from .waiting import Progress, wait

enqueue = blocking(calls.enqueue)
enqueue_many = blocking(calls.enqueue_many)
stream = blocking(calls.stream)
set_tenant = blocking(calls.set_tenant)
cancel = blocking(calls.cancel)
approve = blocking(calls.approve)

__all__ = [
    "Attachment",
    "Chat",
    "DataButton",
    "Effect",
    "Enqueued",
    "Error",
    "HttpCall",
    "Invalid",
    "Json",
    "LinkButton",
    "Mail",
    "Message",
    "Options",
    "Progress",
    "Slot",
    "Stale",
    "State",
    "Turn",
    "Turns",
    "aio",
    "approve",
    "cancel",
    "enqueue",
    "enqueue_many",
    "set_tenant",
    "stream",
    "wait",
]
