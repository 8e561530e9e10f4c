"""The current job, on the records of standard `logging`."""

import logging

from queue_runtime import current_job

__all__ = ["JobFilter"]


class JobFilter(logging.Filter):
    """Gives each record `job_id`, `job_kind`, `job_attempt` and `job_queue`: None outside a job.

    Add it to a logging handler, since a logger's filters do not see its children's records.
    A field that a record already has is kept.
    """

    def filter(self, record: logging.LogRecord) -> bool:
        job = current_job()
        for field in ("id", "kind", "attempt", "queue"):
            vars(record).setdefault(f"job_{field}", getattr(job, field, None))
        return True
