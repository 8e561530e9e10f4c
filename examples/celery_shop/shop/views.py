from celery.result import AsyncResult
from django.db import transaction
from django.http import JsonResponse
from django.views.decorators.http import require_POST

from shop import tasks
from shop.models import Order


@require_POST
@transaction.atomic
def place_order(request):
    order = Order.objects.create(email=request.POST["email"])
    result = tasks.fulfil(order, request.POST.getlist("item"))
    return JsonResponse({"order": order.id, "task": result.id}, status=202)


def task_status(request, task_id):
    result = AsyncResult(task_id)
    grams = result.result if result.successful() else None
    return JsonResponse({"state": result.state, "grams": grams})
