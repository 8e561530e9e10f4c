"""The dashboard's place in the admin: a link on its index, and room below its URL."""

from typing import Any

from django.contrib import admin
from django.http import Http404, HttpResponseRedirect
from django.urls import NoReverseMatch, URLPattern, path, reverse

from queue_runtime.django.models import Queue


def _dashboard() -> str | None:
    try:
        return str(reverse("queue_runtime:dashboard"))
    except NoReverseMatch:
        return None


@admin.register(Queue)
class DashboardLink(admin.ModelAdmin):
    """The model has no rows, so its one page leads to the dashboard."""

    def get_urls(self) -> list[Any]:
        view = self.admin_site.admin_view(self._to_dashboard)
        return [path("", view, name="queue_runtime_queue_changelist")]

    def get_model_perms(self, request: Any) -> dict[str, bool]:
        return {"view": bool(_dashboard()) and self.has_view_or_change_permission(request)}

    def _to_dashboard(self, request: Any) -> Any:
        if not (url := _dashboard()):
            raise Http404("queue_runtime.django.urls is not included in the project's URLs")
        return HttpResponseRedirect(url)


class _AllButTheDashboard(URLPattern):
    """The admin's last pattern takes every address, and would hide a dashboard that follows."""

    def resolve(self, path: str) -> Any:
        try:
            address = f"{reverse(f'{admin.site.name}:index')}{path}/"
            if address.startswith(reverse("queue_runtime:dashboard")):
                return None
        except NoReverseMatch:
            pass
        return super().resolve(path)


def _urls_of_admin(original: Any = admin.site.get_urls) -> list[Any]:
    return [
        _AllButTheDashboard(url.pattern, url.callback)
        if getattr(url, "lookup_str", "").endswith(".catch_all_view")
        else url
        for url in original()
    ]


admin.site.get_urls = _urls_of_admin
