from django.db import migrations

from queue_runtime.django.schema import MigrateTo


class Migration(migrations.Migration):
    atomic = False
    dependencies = (("queue_runtime", "0002_workflows"),)
    operations = (MigrateTo(3),)
