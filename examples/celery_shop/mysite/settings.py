"""A project that was written for Celery on Redis. Its settings for Celery are as they were."""

from pathlib import Path

from celery.schedules import crontab

BASE_DIR = Path(__file__).resolve().parent.parent

SECRET_KEY = "for this example only"
DEBUG = True
ROOT_URLCONF = "mysite.urls"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
EMAIL_BACKEND = "django.core.mail.backends.console.EmailBackend"

INSTALLED_APPS = [
    "queue_runtime.django",
    "shop",
]

DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": BASE_DIR / "db.sqlite3"}}

PACKING_SECONDS = 2

CELERY_BROKER_URL = "redis://localhost:6379/0"
CELERY_RESULT_BACKEND = "redis://localhost:6379/1"
CELERY_TIMEZONE = "Europe/Berlin"
CELERY_TASK_ROUTES = {"shop.tasks.send_receipt": {"queue": "mail"}}
CELERY_BEAT_SCHEDULE = {
    "delete-failed-orders": {
        "task": "shop.tasks.delete_failed_orders",
        "schedule": crontab(minute=30, hour=2, day_of_week="mon", day_of_month="1-7"),
    },
}
