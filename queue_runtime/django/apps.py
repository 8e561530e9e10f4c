"""What happens as Django starts."""

from django.apps import AppConfig
from django.core.checks import Tags, register
from django.db.backends.signals import connection_created
from django.db.models.signals import post_migrate
from django.utils.module_loading import autodiscover_modules

from queue_runtime.django import checks, schema, tasks_framework
from queue_runtime.django.project import runtime


class QueueRuntimeConfig(AppConfig):
    name = "queue_runtime.django"
    label = "queue_runtime"
    verbose_name = "Job queue"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        register(checks.settings_are_usable, self.label)
        register(checks.task_backends_are_usable, self.label)
        register(checks.tasks_can_be_stored, self.label)
        register(checks.dashboard_is_reachable, self.label, Tags.urls)
        connection_created.connect(runtime._connections.prepare)
        post_migrate.connect(schema.after_migrate_or_flush, self)
        autodiscover_modules("tasks")
        tasks_framework.load_backends()
        runtime._finish_loading()
