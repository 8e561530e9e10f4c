from django.db import transaction
from django.http import JsonResponse
from django.shortcuts import get_object_or_404
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_POST

from queue_runtime.django import runtime
from shop.models import Order
from shop.tasks import fulfil


@csrf_exempt
@require_POST
def place(request):
    with transaction.atomic():
        order = Order.objects.create(email=request.POST["email"])
        fulfil.using(tags=[f"order-{order.pk}"]).enqueue_sync(order.pk)
    return JsonResponse({"id": order.pk}, status=201)


@csrf_exempt
@require_POST
def pack(request, pk):
    tag = f"order-{pk}"
    told = runtime.jobs.signal_many_sync("packed", request.POST["parcel"], tags_all=[tag])
    return JsonResponse({}, status=202 if told else 404)


def show(request, pk):
    order = get_object_or_404(Order, pk=pk)
    return JsonResponse({"state": order.state, "parcel": order.parcel})
