"""Run a Celery application on a runtime, with no broker.

Celery's own code builds each message and runs each task. This package replaces what is under that
code: the broker, the result backend, the worker and beat.
"""

from queue_runtime.celery.adoption import adopt
from queue_runtime.celery.broker import transaction
from queue_runtime.celery.calls import call

__all__ = ["adopt", "call", "transaction"]
