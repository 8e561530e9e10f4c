"""The promises, as rules over the evidence. This shares no code with the queue."""

from collections import Counter, defaultdict
from itertools import pairwise, product

from tests.chaos.rules import BURST, RATE, SLOTS

FINAL = ("completed", "cancelled", "discarded")


def check(evidence):
    """Every broken promise, as "rule: what happened"."""
    return [f"{rule.__name__}: {problem}" for rule in RULES for problem in rule(evidence)]


def lost(evidence):
    for name, id in evidence.acknowledged:
        if id not in evidence.jobs or evidence.jobs[id].name != name:
            yield f"{name} was acknowledged as job {id}, which is not there"
    stored = Counter(job.parent for job in evidence.jobs.values())
    for id, count in evidence.children.items():
        if stored[id] != count:
            yield f"job {id} has {stored[id]} of its {count} children"


def stuck(evidence):
    for job in evidence.jobs.values():
        if job.state not in FINAL and job.kind not in ("tick", "endless"):  # these never stop
            yield f"{job} never finished"


def invented(evidence):
    """Once for each enqueue, unique key or tick, and never after a rollback."""
    # A tick is known by its due time, which it loses in a rescue.
    names = Counter(
        (job.run_at or job.id) if job.kind == "tick" else job.name for job in evidence.jobs.values()
    )
    for name, count in names.items():
        if count > (name not in evidence.rolled_back):
            yield f"{name} is stored {count} times"
    for id in evidence.executions.keys() - evidence.jobs.keys():
        yield f"job {id} ran, but is not stored"


def outcome(evidence):
    """One outcome is accepted: the expected one, from the holder of the last claim."""
    let_down = {
        job.id
        for job, sources, after_failure in _dependants(evidence)
        if after_failure == "cancel" and any(source.state != "completed" for source in sources)
    }
    for job in (job for job in evidence.jobs.values() if job.state in FINAL):
        if evidence.outcomes[job.id] != 1:
            yield f"job {job.id} had {evidence.outcomes[job.id]} outcomes accepted"
        ending = job.args.get("ending")
        expected = {"discarded" if ending == "discard" or job.kind == "hopeless" else "completed"}
        has_expired = ending == "in time" and not evidence.executions[job.id]
        if job.id in evidence.cancelled or job.id in let_down or has_expired:
            expected = {"cancelled"}
        elif job.id in evidence.cancelling:
            expected.add("cancelled")  # the reply may have been lost
        elif ending == "deadline":
            expected.add("discarded")
        if job.state not in expected:
            yield f"{job} should be {' or '.join(expected)}"
        if job.state == "completed":
            claims = [execution.claim for execution in evidence.executions[job.id]]
            if not job.result == job.last_claim == max(claims, default=-1):
                yield f"{job} does not have the result of its last claim, of {claims}"


def effect(evidence):
    for job in (job for job in evidence.jobs.values() if job.kind in ("effect", "flow")):
        if evidence.effects[job.id] != (job.state == "completed"):
            yield f"job {job.id} is {job.state}, with {evidence.effects[job.id]} effects"


def repeated(evidence):
    for first, second, cause in repeats(evidence):
        if first.claim == second.claim:
            yield f"one claim ran twice: {first} and {second}"
        elif cause is None:
            yield f"no fault explains that {first} was followed by {second}"


def repeats(evidence):
    """Each execution that was followed by another without asking for it, and the fault to blame.

    One is overtaken when an execution that lost the job to a fault commits their step first.
    """
    for executions in evidence.executions.values():
        cause = None
        for first, second in pairwise(executions):
            if first.ending != "planned" or first.claim == second.claim:
                blamed = (f for f in evidence.faults if _explains(f, first, second, evidence.lease))
                cause = next(blamed, cause if first.ending == "overtaken" else None)
                yield first, second, cause


def _explains(fault, first, second, lease):
    """It must have hit the holder, while that held the job. A lease can lapse just afterwards."""
    hit = fault.outage or first.pid in (fault.stopped, fault.isolated)
    hit |= fault.breaks_connections and first.ending == "raised"
    held_until = second.claimed
    if first.pid != fault.stopped:  # only then is an outcome lost, however long it has waited
        held_until = min(held_until, first.ended + lease)
    return hit and fault.began <= held_until and first.claimed <= fault.ended + lease / 2


def _spans(evidence, job):
    """When the job's handlers ran. A stopped process cannot know that it has lost a job."""
    for execution in evidence.executions[job.id]:
        ended = execution.ended
        if execution.claim != job.last_claim or execution.ending is None:
            for fault in (fault for fault in evidence.faults if fault.stopped == execution.pid):
                if execution.claimed <= fault.ended:
                    ended = min(ended, fault.began)
        if execution.began <= ended:
            yield execution.began, ended, job.id


def _crowds(spans, most):
    inside = set()
    edges = [(span[0], True, span[2]) for span in spans]
    edges += [(span[1], False, span[2]) for span in spans]
    for _, begins, id in sorted(edges):
        inside.add(id) if begins else inside.discard(id)
        if begins and len(inside) > most:
            yield sorted(inside)


def _by(jobs, key):
    sets = defaultdict(list)
    for job in jobs:
        sets[key(job)].append(job)
    sets.pop(None, None)
    return sets.items()


def concurrency(evidence):
    limited = (job for job in evidence.jobs.values() if job.kind == "limited")
    for key, jobs in _by(limited, lambda job: job.args["key"]):
        for crowd in _crowds([span for job in jobs for span in _spans(evidence, job)], SLOTS):
            yield f"jobs {crowd} ran at once under {key}"


def rate(evidence):
    """A claim is stamped after it takes its tokens, so a pause between can join two bursts."""
    rated = (job for job in evidence.jobs.values() if job.kind == "rated")
    for key, jobs in _by(rated, lambda job: job.args["key"]):
        starts = sorted(e.claimed for job in jobs for e in evidence.executions[job.id])
        level = 0
        for before, start in pairwise([0, *starts]):
            level = max(level - (start - before) * RATE, 0) + 1
            if level > 2 * BURST:
                yield f"{key} was over its rate at {start:.3f}"


def order(evidence):
    """A group's jobs run one at a time, and the acknowledged ones in the order of enqueue."""
    places = {id: place for place, (_, id) in enumerate(evidence.acknowledged)}
    for group, jobs in _by(evidence.jobs.values(), lambda job: job.group):
        spans = sorted(span for job in jobs for span in _spans(evidence, job))
        for crowd in _crowds(spans, 1):
            yield f"jobs {crowd} of group {group} ran at once"
        for before, after in pairwise(id for _, _, id in spans if id in places):
            if places[before] > places[after]:
                yield f"job {before} of group {group} ran before job {after}"


def tree(evidence):
    for parent, children in _by(evidence.jobs.values(), lambda job: job.parent):
        last = max((span[1] for job in children for span in _spans(evidence, job)), default=0)
        finished = all(job.state in FINAL for job in children)
        if any(e.began < last or not finished for e in evidence.executions[parent]):
            yield f"job {parent} ran before its children had finished"


def _dependants(evidence):
    named = {job.name: job for job in evidence.jobs.values()}
    for name, (sources, after_failure) in evidence.after.items():
        if name in named:
            yield named[name], [named[source] for source in sources], after_failure


def dependency(evidence):
    for job, sources, after_failure in _dependants(evidence):
        for execution, source in product(evidence.executions[job.id], sources):
            if source.finalized_at is None or execution.claim < source.finalized_at:
                yield f"job {job.id} ran before job {source.id} had finished"
            elif after_failure == "cancel" and source.state != "completed":
                yield f"job {job.id} ran though job {source.id} was {source.state}"


def hook(evidence):
    """A second hook for one discard is `invented`."""
    mourned = {job.args["job"]["id"] for job in evidence.jobs.values() if job.kind == "mourn"}
    for job in (job for job in evidence.jobs.values() if job.kind == "hopeless"):
        if (job.id in mourned) != (job.state == "discarded"):
            yield f"job {job.id} is {job.state}, with{'' if job.id in mourned else 'out'} a hook"


def path(evidence):
    """Every replay is given what the first run was: its own signal, or else the timeout."""
    for id, paths in evidence.paths.items():
        job = evidence.jobs[id]
        allowed = {job.name, "timed out"} if job.args["timeout"] else {job.name}
        if len(paths) > 1 or not paths <= allowed:
            yield f"the wait of job {id} gave {sorted(paths)}"


def signal(evidence):
    """A signal by key is read once, by one generation of one of its flow's jobs."""
    read = Counter(value for job in evidence.jobs.values() for value in job.args.get("read", ()))
    for value in evidence.told | read.keys():
        if read[value] != 1:
            yield f"the signal {value} was read {read[value]} times"


def stream(evidence):
    """A stream holds the last try of each step and nothing twice, and so did its live reader."""
    for job in evidence.jobs.values():
        stored = evidence.streams[job.id]
        if job.kind == "talk" and job.state == "completed":
            if not job.args["said"] == stored == evidence.shown.get(job.id, stored):
                yield f"{job} has stored {stored}, and showed {evidence.shown.get(job.id)}"
        elif job.kind == "endless" and (job.state in FINAL or len(stored) > 100):
            yield f"{job} should go on, and has {len(stored)} items"


def undo(evidence):
    """A saga that does not complete has each of its effects undone, one by one, newest first."""
    named = {job.name: job for job in evidence.jobs.values() if job.kind == "unbook"}
    for saga in (job for job in evidence.jobs.values() if job.kind == "saga"):
        undos = [job for n in (2, 1, 0) if (job := named.get(f"{saga.name} undo {n}"))]
        owed = 0 if saga.state == "completed" else evidence.effects[saga.id]
        if len(undos) != owed:
            yield f"job {saga.id} is {saga.state}, and has {len(undos)} undos rather than {owed}"
        for first, second in pairwise(undos):
            if any(
                e.claim < (first.finalized_at or e.claim + 1)
                for e in evidence.executions[second.id]
            ):
                yield f"undo job {second.id} ran before job {first.id} had ended"


RULES = [
    lost,
    stuck,
    invented,
    outcome,
    effect,
    repeated,
    concurrency,
    rate,
    order,
    tree,
    dependency,
    hook,
    path,
    signal,
    undo,
    stream,
]
