"""What happens as Django starts, and what `manage.py check` says. No check opens the database."""

from typing import Any

import asgiref
from django.apps import AppConfig, apps
from django.conf import settings
from django.core.checks import Error, Tags, register
from django.db.backends.signals import connection_created
from django.db.models.signals import post_migrate
from django.urls import NoReverseMatch, get_script_prefix, resolve, reverse
from django.utils.module_loading import autodiscover_modules
from django.utils.version import get_version_tuple

from queue_runtime.django import schema, tasks_framework
from queue_runtime.django.project import runtime, with_every_task
from queue_runtime.errors import QueueError


class QueueRuntimeConfig(AppConfig):
    name = "queue_runtime.django"
    label = "queue_runtime"
    verbose_name = "Job queue"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        register(settings_are_usable, self.label)
        register(task_backends_are_usable, self.label)
        register(tasks_can_be_stored, self.label)
        register(dashboard_is_reachable, self.label, Tags.urls)
        connection_created.connect(runtime._connections.prepare)
        post_migrate.connect(schema.after_migrate_or_flush, self)
        autodiscover_modules("tasks")
        tasks_framework.load_backends()
        runtime._finish_loading()


def settings_are_usable(**options: Any) -> list[Any]:
    errors = []
    try:
        runtime._connections.bind()
    except QueueError as error:
        errors.append(Error(str(error), id="queue_runtime.E001"))
    if get_version_tuple(asgiref.__version__) < (3, 13):
        message = f"the job queue needs asgiref 3.13 or later, and this is {asgiref.__version__}"
        errors.append(Error(message, "pip install --upgrade asgiref", id="queue_runtime.E002"))
    return errors


def tasks_can_be_stored(**options: Any) -> list[Any]:
    errors = []
    for definition in dict.fromkeys(with_every_task()._definitions.values()):
        try:
            definition.signature.check()
        except QueueError as error:
            hint = "To refer to a model instance, pass its primary key."
            errors.append(Error(str(error), hint, id="queue_runtime.E003"))
    return errors


def task_backends_are_usable(**options: Any) -> list[Any]:
    return [Error(mistake, id="queue_runtime.E004") for mistake in tasks_framework.load_backends()]


def dashboard_is_reachable(**options: Any) -> list[Any]:
    try:
        url = getattr(settings, "ROOT_URLCONF", None) and reverse("queue_runtime:dashboard")
    except NoReverseMatch:
        url = None
    if not url:
        return []
    problems = []
    if (match := resolve(f"/{url.removeprefix(get_script_prefix())}")).app_name != "queue_runtime":
        problems.append(
            f"the pattern {match.route!r} hides the dashboard at {url}; put the dashboard first"
        )
    if not apps.is_installed("django.contrib.auth"):
        problems.append("the dashboard signs people in with django.contrib.auth, so install that")
    return [Error(problem, id="queue_runtime.E005") for problem in problems]
