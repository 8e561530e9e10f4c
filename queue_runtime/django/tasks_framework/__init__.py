"""A backend for Django's own `@task`, and for its backport."""

from importlib import import_module
from typing import Any

import django
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured

BACKEND = "queue_runtime.django.TaskBackend"


def framework(module: str = "") -> Any:
    """A module of the tasks framework. The backport's classes and signals are its own."""
    uses_backport = django.VERSION < (6,) or "django_tasks" in settings.INSTALLED_APPS
    package = "django_tasks" if uses_backport else "django.tasks"
    try:
        return import_module(f"{package}.{module}" if module else package)
    except ModuleNotFoundError as error:
        raise ImproperlyConfigured(
            f"{BACKEND} needs Django 6, or the backport: pip install django-tasks"
        ) from error


def load_backends() -> list[str]:
    """Make the backends of `TASKS` that are ours, and give what is wrong with them."""
    mistakes = []
    for alias, entry in getattr(settings, "TASKS", {}).items():
        if entry.get("BACKEND") == BACKEND:
            try:
                mistakes += framework().task_backends[alias].mistakes
            except ImproperlyConfigured as error:
                mistakes.append(str(error))
    return mistakes
