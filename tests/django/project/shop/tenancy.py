"""A tenant kept in each of the places where Django's libraries keep one."""

import threading
from contextlib import contextmanager
from contextvars import ContextVar

from django.db import connection

from queue_runtime import Middleware
from shop.models import Order

wanted, in_variable, on_thread = ContextVar("wanted"), ContextVar("tenant"), threading.local()


class Tenancy(Middleware):
    async def around(self, ctx, call_next):
        await Order.objects.acount()  # before there is a tenant
        wanted.set(ctx.job.args["tenant"])
        return await call_next()

    @contextmanager
    def in_thread(self):
        on_thread.tenant = connection.tenant = wanted.get()
        token = in_variable.set(wanted.get())
        try:
            yield
        finally:
            in_variable.reset(token)
            on_thread.tenant = connection.tenant = None


def seen():
    return [in_variable.get(None), getattr(on_thread, "tenant", None), connection.tenant]


def seen_by(tenant: str) -> list:
    return seen()
