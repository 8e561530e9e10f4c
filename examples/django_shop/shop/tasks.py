from datetime import timedelta

from django.core.mail import send_mail

from queue_runtime import Context, SignalTimeout
from queue_runtime.django import runtime
from shop.models import Order


@runtime.task(queue="mail", max_attempts=5)
def write_to_customer(order_id: int, subject: str) -> None:
    order = Order.objects.get(pk=order_id)
    send_mail(subject, f"This is about order {order.pk}.", None, [order.email])


def set_state(order_id: int, state: str, parcel: str = "") -> None:
    Order.objects.filter(pk=order_id).update(state=state, parcel=parcel)


@runtime.task(context=True)
async def fulfil(ctx: Context, order_id: int) -> None:
    await ctx.run("confirm", write_to_customer.call(order_id, "Thank you"))
    try:
        parcel = await ctx.wait("packed", str, timeout=timedelta(days=7))
    except SignalTimeout:
        await ctx.step("abandon", set_state, order_id, "abandoned")
        return
    await ctx.step("ship", set_state, order_id, "shipped", parcel)
    await ctx.sleep("delivery", timedelta(days=3))
    await ctx.run("ask", write_to_customer.call(order_id, "How did we do?"))


@runtime.task
def delete_abandoned() -> int:
    deleted, _ = Order.objects.filter(state="abandoned").delete()
    return deleted


runtime.schedule("tidy", delete_abandoned.call(), cron="0 3 * * *", tz="Europe/London")
