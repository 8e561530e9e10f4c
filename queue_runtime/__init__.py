"""A job queue for async Python that lives in your SQLite or Postgres database."""

from queue_runtime.api.by_key import KeyHandle
from queue_runtime.api.handle import Handle
from queue_runtime.api.jobs import JobTree
from queue_runtime.api.matching import JobPage
from queue_runtime.api.runtime import Runtime
from queue_runtime.api.shards import Shards, ShardsWorker
from queue_runtime.api.task import Task
from queue_runtime.api.tasks import Tasks
from queue_runtime.arguments.providers import Depends
from queue_runtime.client.events import Event, EventType
from queue_runtime.errors import (
    ClaimLost,
    ConfigurationError,
    DatabaseError,
    DatabaseUnavailable,
    InvalidInput,
    JobCancelled,
    JobFailed,
    JobNotFound,
    JobStateError,
    NotFound,
    ProcessDied,
    QueueError,
    SchemaError,
    SignalTimeout,
    StaleCursor,
    StepFailed,
    UniqueConflict,
)
from queue_runtime.model.activity import Figures
from queue_runtime.model.call import Call
from queue_runtime.model.control_flow import Cancel, Discard, Retry, Snooze
from queue_runtime.model.explanation import Explanation, Reason
from queue_runtime.model.generations import Continue
from queue_runtime.model.job import AttemptError, Job, Progress
from queue_runtime.model.limits import ConcurrencyLimit, RateLimit
from queue_runtime.model.policy import Constant, Exponential, Linear
from queue_runtime.model.process_pool import ProcessPool
from queue_runtime.model.row import State
from queue_runtime.model.streams import StreamItem
from queue_runtime.model.unique import DuplicateReason, EnqueueOutcome, Unique
from queue_runtime.model.workflows.records import StepKind, StepState
from queue_runtime.model.workflows.views import KeptSignal, Signal, Step
from queue_runtime.operations.admin.checks import Finding
from queue_runtime.operations.admin.filters import Filter
from queue_runtime.operations.admin.graph import GraphNode, JobGraph
from queue_runtime.operations.admin.queues import Queue
from queue_runtime.operations.admin.search import FailureGroup
from queue_runtime.operations.admin.waits import Waiting
from queue_runtime.operations.jobs.logs import LogLine
from queue_runtime.operations.limits.control import LimitInfo, LimitKey
from queue_runtime.operations.schedules.stored import Schedule
from queue_runtime.operations.workers.activity import Activity, TaskActivity
from queue_runtime.operations.workers.registry import WorkerInfo
from queue_runtime.storage.migrations import SchemaStatus
from queue_runtime.worker.attempt.attempt import current_job
from queue_runtime.worker.context import Context
from queue_runtime.worker.deploys import ReplayReport
from queue_runtime.worker.extension import Extension
from queue_runtime.worker.middleware import Middleware
from queue_runtime.worker.pool import Health, Worker
from queue_runtime.worker.workflows.children import Child
from queue_runtime.worker.workflows.requests import Request

__all__ = [
    "Activity",
    "AttemptError",
    "Call",
    "Cancel",
    "Child",
    "ClaimLost",
    "ConcurrencyLimit",
    "ConfigurationError",
    "Constant",
    "Context",
    "Continue",
    "DatabaseError",
    "DatabaseUnavailable",
    "Depends",
    "Discard",
    "DuplicateReason",
    "EnqueueOutcome",
    "Event",
    "EventType",
    "Explanation",
    "Exponential",
    "Extension",
    "FailureGroup",
    "Figures",
    "Filter",
    "Finding",
    "GraphNode",
    "Handle",
    "Health",
    "InvalidInput",
    "Job",
    "JobCancelled",
    "JobFailed",
    "JobGraph",
    "JobNotFound",
    "JobPage",
    "JobStateError",
    "JobTree",
    "KeptSignal",
    "KeyHandle",
    "LimitInfo",
    "LimitKey",
    "Linear",
    "LogLine",
    "Middleware",
    "NotFound",
    "ProcessDied",
    "ProcessPool",
    "Progress",
    "Queue",
    "QueueError",
    "RateLimit",
    "Reason",
    "ReplayReport",
    "Request",
    "Retry",
    "Runtime",
    "Schedule",
    "SchemaError",
    "SchemaStatus",
    "Shards",
    "ShardsWorker",
    "Signal",
    "SignalTimeout",
    "Snooze",
    "StaleCursor",
    "State",
    "Step",
    "StepFailed",
    "StepKind",
    "StepState",
    "StreamItem",
    "Task",
    "TaskActivity",
    "Tasks",
    "Unique",
    "UniqueConflict",
    "Waiting",
    "Worker",
    "WorkerInfo",
    "current_job",
]
