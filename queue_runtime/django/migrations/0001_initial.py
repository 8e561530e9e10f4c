from django.db import migrations, models

from queue_runtime.django.schema import MigrateTo


class Migration(migrations.Migration):
    initial = True
    atomic = False
    operations = (
        MigrateTo(1),
        migrations.CreateModel(
            name="Queue",
            fields=[("id", models.BigAutoField(primary_key=True, serialize=False))],
            options={
                "managed": False,
                "base_manager_name": "objects",
                "default_permissions": ("view", "change"),
                "verbose_name": "job queue",
            },
        ),
    )
