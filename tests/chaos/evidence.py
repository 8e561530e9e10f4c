"""All that is known after a run: from the ledger, from plain SQL, and about the faults."""

import json
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from tests.chaos.ledger import entries

_WHEN_FINAL = """
    AFTER UPDATE ON queue_runtime_jobs FOR EACH ROW WHEN (new.finalized_at IS NOT NULL AND (
        old.state <> new.state OR coalesce(old.result, '') <> coalesce(new.result, '')
    ))
"""
_RECORD = "INSERT INTO outcomes VALUES (new.id);"
_TRIGGERS = {
    "sqlite": [f"CREATE TRIGGER outcome {_WHEN_FINAL} BEGIN {_RECORD} END"],
    "postgres": [
        f"CREATE FUNCTION record() RETURNS trigger AS $$ BEGIN {_RECORD} RETURN NULL; END $$"
        " LANGUAGE plpgsql",
        f"CREATE TRIGGER outcome {_WHEN_FINAL} EXECUTE FUNCTION record()",
    ],
}


@dataclass
class Fault:
    """What a fault can explain, between `began` and `ended`.

    `stopped` is a process that ran no code, and `isolated` one that could not reach the database.
    In an `outage` none could. One that `breaks_connections` can fail a handler's own queries.
    """

    kind: str
    began: float = 0
    ended: float = math.inf
    stopped: int | None = None
    isolated: int | None = None
    outage: bool = False
    breaks_connections: bool = False


@dataclass
class Execution:
    """`claim` is the microsecond at which the job was claimed. Other times are seconds."""

    job: int
    claim: int
    pid: int
    began: float
    ended: float = math.inf
    ending: str | None = None

    @property
    def claimed(self):
        return self.claim / 1e6


@dataclass
class StoredJob:
    id: int
    kind: str
    state: str
    args: dict
    result: int | None
    last_claim: int | None
    group: str | None = None
    parent: int | None = None
    run_at: int = 0
    finalized_at: int | None = None

    @property
    def name(self):
        if self.kind == "mourn":
            return f"the hook of job {self.args['job']['id']}"
        if self.kind == "tally":  # one name has a job for each time that it starts
            return f"job {self.id} of {self.args['name']}"
        return self.args.get("name") or self.args.get("names")


@dataclass
class Evidence:
    lease: float
    faults: list = field(default_factory=list)
    jobs: dict = field(default_factory=dict)
    executions: dict = field(default_factory=lambda: defaultdict(list))
    """By job, in the order of their claims."""
    acknowledged: list = field(default_factory=list)
    """Names and ids, in each producer's order."""
    children: dict = field(default_factory=dict)
    after: dict = field(default_factory=dict)
    """By a job's name: the names of its dependencies, and its `after_failure`."""
    paths: dict = field(default_factory=lambda: defaultdict(set))
    """By job: all that its wait has given, over its replays."""
    told: set = field(default_factory=set)
    """The values of the signals by key that were acknowledged, and of the replies."""
    streams: dict = field(default_factory=lambda: defaultdict(list))
    """By job: the values that its stream holds."""
    shown: dict = field(default_factory=dict)
    """By job: what a live reader was left with, if it saw the job end."""
    rolled_back: set = field(default_factory=set)
    cancelling: set = field(default_factory=set)
    cancelled: set = field(default_factory=set)
    refused: int = 0
    outcomes: Counter = field(default_factory=Counter)
    effects: Counter = field(default_factory=Counter)


def record_outcomes(site):
    """The database itself notes each final outcome that it accepts, even if it is overwritten."""
    for statement in ("CREATE TABLE outcomes (job bigint)", *_TRIGGERS[site.dialect]):
        site.sql(statement)


def gather(site, folder, faults, lease):
    evidence = Evidence(lease, faults)
    _read_ledger(evidence, folder)
    for id, kind, state, args, result, *rest in site.sql(
        "SELECT id, kind, state, args, result, attempted_at, group_key, parent_id,"
        " CASE WHEN errors IS NULL THEN run_at END, finalized_at FROM queue_runtime_jobs"
    ):
        result = json.loads(result or "null")
        evidence.jobs[id] = StoredJob(id, kind, state, json.loads(args), result, *rest)
    for job, value in site.sql(
        "SELECT job_id, value FROM queue_runtime_stream_items WHERE value IS NOT NULL"
        " ORDER BY job_id, number"
    ):
        evidence.streams[job].append(json.loads(value))
    evidence.outcomes.update(job for (job,) in site.sql("SELECT job FROM outcomes"))
    evidence.effects.update(job for (job,) in site.sql("SELECT job FROM effects"))
    return evidence


def _read_ledger(evidence, folder):
    running = {}
    for pid, event, at, details in entries(folder):
        match event, details:
            case "began", [job, claim]:
                running[pid, job, claim] = execution = Execution(job, claim, pid, at)
                evidence.executions[job].append(execution)
            case "ended", [job, claim, ending]:
                execution = running[pid, job, claim]
                execution.ended, execution.ending = at, ending
            case "acknowledged", [name, job]:
                evidence.acknowledged.append((name, job))
            case "children", [job, count]:
                evidence.children[job] = count
            case "after", [name, *dependencies]:
                evidence.after[name] = dependencies
            case "path", [job, path]:
                evidence.paths[job].add(path)
            case "shown", [job, values]:
                evidence.shown[job] = values
            case "told", [value]:
                evidence.told.add(value)
            case "rolled back", [name]:
                evidence.rolled_back.add(name)
            case "cancelling" | "cancelled", [job]:
                getattr(evidence, event).add(job)
            case "refused", _:
                evidence.refused += 1
    for executions in evidence.executions.values():
        executions.sort(key=lambda execution: execution.claim)
