"""Django ties each permission to a model. This one exists for that alone, and has no table."""

from typing import Any

from django.db import models


class _NoRows(models.Manager):
    """`dumpdata` reads every model."""

    def get_queryset(self) -> Any:
        return super().get_queryset().none()


class Queue(models.Model):
    objects = _NoRows()

    class Meta:
        managed = False
        base_manager_name = "objects"
        default_permissions = ("view", "change")
        verbose_name = "job queue"
