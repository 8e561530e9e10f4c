from django.db import migrations

from queue_runtime.django.schema import MigrateTo


class Migration(migrations.Migration):
    atomic = False
    dependencies = (("queue_runtime", "0001_initial"),)
    operations = (MigrateTo(2),)
