"""Each test gives its database, and whatever else it changes, as JSON in SHOP_SETTINGS."""

import json
import os

import django

SECRET_KEY = "for tests"
ALLOWED_HOSTS = ["127.0.0.1"]
ROOT_URLCONF = "urls"
STATIC_URL = "static/"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
INSTALLED_APPS = [
    *(f"django.contrib.{app}" for app in ("admin", "auth", "contenttypes", "sessions", "messages")),
    *(["django_tasks"] if django.VERSION < (6,) else []),
    "shop",
    "queue_runtime.django",
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
_PROCESSORS = [
    "django.template.context_processors.request",
    "django.contrib.auth.context_processors.auth",
    "django.contrib.messages.context_processors.messages",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {"context_processors": _PROCESSORS},
    }
]
TASKS = {
    "default": {"BACKEND": "queue_runtime.django.TaskBackend", "QUEUES": ["default", "mail"]},
    "patient": {"BACKEND": "queue_runtime.django.TaskBackend", "OPTIONS": {"MAX_ATTEMPTS": 2}},
    "hasty": {"BACKEND": "queue_runtime.django.TaskBackend", "OPTIONS": {"TIMEOUT": 0.05}},
}
globals().update(json.loads(os.environ["SHOP_SETTINGS"]))
