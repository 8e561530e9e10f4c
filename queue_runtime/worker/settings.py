"""A worker's options, checked."""

import os
import re
import secrets
import socket
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Literal, TypeAlias, TypedDict

from queue_runtime import values
from queue_runtime.arguments import keys
from queue_runtime.cores import usable_cores
from queue_runtime.model.definition import Definition, allowances_of
from queue_runtime.model.limits import Allowance, check_tenancy
from queue_runtime.model.options import check_known
from queue_runtime.model.process_pool import MAX_SIZE, ProcessPool
from queue_runtime.model.published import Published
from queue_runtime.model.scope import Scope
from queue_runtime.model.timetable import Plan
from queue_runtime.operations.jobs.claim import Served
from queue_runtime.operations.jobs.end_hooks import Hooks
from queue_runtime.operations.workers.registry import Profile
from queue_runtime.values import Duration
from queue_runtime.worker.workflows.code import digest_of

Queues: TypeAlias = Iterable[str] | Mapping[str, int] | None


class WorkerOptions(TypedDict, total=False):
    """What `runtime.worker` and `runtime.work` take, besides `queues` and `deps`."""

    concurrency: int
    grace: Duration
    lease: Duration
    poll_interval: Duration
    leader: bool
    repair: bool
    process_pool: ProcessPool | Literal[False]


def check_concurrency(value: object, low: int = 1) -> int:
    return values.check_int(value, "concurrency", low, 1_000_000)


class Settings:
    """The tasks and schedules are those that were registered when the worker started."""

    def __init__(
        self,
        definitions: Mapping[str, Definition],
        plans: Sequence[Plan],
        queues: Iterable[str] | Mapping[str, int],
        options: WorkerOptions,
        shard: str | None = None,
        scope: Scope | None = None,
    ) -> None:
        check_known(options, [*WorkerOptions.__annotations__, "queues", "deps"])
        self.definitions = dict(definitions)
        self.plans = plans
        self.shard = shard
        self.scope = scope or Scope()
        for limit in (limit for task in definitions.values() for limit in task.limits):
            check_tenancy(limit, self.scope.names)
        self.hooks: Hooks = {
            (ending, kind): hook
            for kind, task in definitions.items()
            for ending, hook in task.hooks.items()
        }
        self.grace = values.seconds(options.get("grace", 5), "grace")
        self.lease = values.seconds(options.get("lease", 20), "lease", positive=True)
        self.lease_micros = values.micros(self.lease, "lease")
        self.poll_interval = values.seconds(
            options.get("poll_interval", 1), "poll_interval", positive=True
        )
        self.leader = options.get("leader", True)
        self.repair = options.get("repair", True)
        self.renew_interval = min(self.lease / 4, 2.5)

        pool = options.get("process_pool", ProcessPool())
        if pool is not False and not isinstance(pool, ProcessPool):
            raise values.refuse("process_pool", "a ProcessPool or False", pool)
        self.process_pool = pool or ProcessPool()
        self.in_process = [kind for kind, task in definitions.items() if task.in_process and pool]
        self.may_need_process = bool(pool) and any(t.needs_process for t in definitions.values())
        self.pool_size = self.process_pool.size or min(usable_cores(), MAX_SIZE)
        self.processes = self.pool_size if self.in_process else 0

        concurrency = check_concurrency(options.get("concurrency", 100))
        if not isinstance(queues, Mapping):
            queues = dict.fromkeys([queues] if isinstance(queues, str) else queues, concurrency)
        self.queues = {values.check_queue(name): check_concurrency(n) for name, n in queues.items()}

        self._hostname = re.sub(r"[^\w.-]", "_", socket.gethostname())
        self.id = f"{self._hostname}:{os.getpid()}:{secrets.token_hex(3)}"
        if shard is not None:
            self.id += ":" + re.sub(r"[^\w.-]", "_", shard)

    @property
    def served(self) -> Served:
        return Served(list(self.queues), self.definitions)

    @property
    def codes(self) -> dict[str, str]:
        return {kind: digest_of(task) for kind, task in self.definitions.items() if task.context}

    @property
    def codes_that_may_diverge(self) -> dict[str, str]:
        """A durable agent makes a flow of any task, with a context or without."""
        if "queue_runtime.pydantic_ai" not in sys.modules:
            return self.codes
        return {kind: digest_of(task) for kind, task in self.definitions.items()}

    @property
    def role(self) -> str:
        return keys.digest(repr((sorted(self.queues), sorted(self.definitions))))[:16]

    @cached_property
    def published(self) -> dict[str, Published]:
        scope = self.scope.names
        return {kind: Published.of(task, scope) for kind, task in self.definitions.items()}

    @property
    def allowances(self) -> dict[str, Allowance]:
        return allowances_of(self.definitions.values())

    @property
    def profile(self) -> Profile:
        return Profile(
            hostname=self._hostname,
            pid=os.getpid(),
            queues=dict(self.queues),
            kinds=sorted(self.definitions),
            can_lead=bool(self.leader),
            limits=sorted(self.allowances),
            processes=self.processes,
            in_process=self.in_process,
            role=self.role,
            codes=self.codes,
        )
