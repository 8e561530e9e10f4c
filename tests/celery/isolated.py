"""An application that a child process can import."""

import os
import time

from celery import Celery, signals
from celery.exceptions import SoftTimeLimitExceeded

from queue_runtime import Runtime
from queue_runtime.celery import adopt

runtime = Runtime()
app = Celery("isolated", set_as_current=False)
adopt(app, runtime, max_attempts=1)
prepared_in = []


@signals.worker_process_init.connect
def prepare(**_):
    prepared_in.append(os.getpid())


@app.task(shared=False)
def nap(seconds):
    try:
        time.sleep(seconds)
    except SoftTimeLimitExceeded:
        return "woken"
    return prepared_in[-1]


@app.task(shared=False, queue_runtime={"process": True})
def crash():
    os._exit(3)
