"""The dashboard, for `path("admin/queue/", include("queue_runtime.django.urls"))`."""

from django.urls import path, re_path

from queue_runtime.django.views import dashboard

app_name = "queue_runtime"
urlpatterns = [
    path("", dashboard, name="dashboard"),
    re_path(r"^(?P<page>.+)$", dashboard, name="page"),
]
