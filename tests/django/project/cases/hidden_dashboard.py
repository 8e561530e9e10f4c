"""URLs with two mistakes, for `manage.py check` to find."""

from django.http import HttpResponse
from django.urls import include, path, re_path
from shop.models import Order

from queue_runtime.django import runtime

urlpatterns = [re_path("", HttpResponse), path("queue/", include("queue_runtime.django.urls"))]


@runtime.task
def wrong(order: Order) -> None:
    pass
