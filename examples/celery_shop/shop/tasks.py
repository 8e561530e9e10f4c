import time
from smtplib import SMTPException

from celery import Task, chord, shared_task
from django.conf import settings
from django.core.mail import send_mail

from shop.models import Order

WEIGHTS = {"book": 400, "lamp": 1200, "pen": 20}


class OrderTask(Task):
    """A task that takes an `order_id`, and whose failure fails the order."""

    def on_failure(self, exc, task_id, args, kwargs, einfo):
        Order.objects.filter(id=kwargs["order_id"]).update(state="failed")


def fulfil(order, items):
    packing = [pack.s(item, order_id=order.id) for item in items]
    return (chord(packing, ship.s(order_id=order.id)) | send_receipt.s(order_id=order.id)).delay()


@shared_task(base=OrderTask)
def pack(item, *, order_id):
    Order.objects.filter(id=order_id, state="placed").update(state="packing")
    time.sleep(settings.PACKING_SECONDS)
    return WEIGHTS[item]


@shared_task(base=OrderTask, soft_time_limit=30, time_limit=60)
def ship(weights, *, order_id):
    Order.objects.filter(id=order_id).update(state="shipped")
    return sum(weights)


@shared_task(autoretry_for=[SMTPException], retry_backoff=True, rate_limit="10/s")
def send_receipt(grams, *, order_id):
    order = Order.objects.get(id=order_id)
    send_mail("Your order has shipped", f"It weighs {grams} g.", None, [order.email])
    return grams


@shared_task(ignore_result=True)
def delete_failed_orders():
    Order.objects.filter(state="failed").delete()
