"""Letting the dashboard live below the admin's URL.

The admin ends with a pattern that takes every other address, so that it would hide a dashboard
that comes after it in `urlpatterns`.
"""

from typing import Any

from django.contrib import admin
from django.urls import NoReverseMatch, URLPattern, reverse


class _AllButTheDashboard(URLPattern):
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
