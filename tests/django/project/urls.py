from django.contrib import admin
from django.db import transaction
from django.http import JsonResponse
from django.urls import include, path
from shop.models import Order
from shop.tasks import ship, ship_async


@transaction.atomic
def order(request):
    job = ship.enqueue_sync(Order.objects.create().pk)
    transaction.set_rollback("regret" in request.GET)
    return JsonResponse({"job": job.id})


async def order_async(request):
    job = await ship_async.enqueue((await Order.objects.acreate()).pk)
    return JsonResponse({"job": (await job.job()).id})


urlpatterns = [
    path("admin/", admin.site.urls),
    path("order", order),
    path("order-async", order_async),
]
urlpatterns += [path("admin/queue/", include("queue_runtime.django.urls"))]
