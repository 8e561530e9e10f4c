"""Each of the checker's rules can fail, shown on histories that are written out here."""

import pytest

from tests.chaos.checker import check
from tests.chaos.evidence import Evidence, Execution, Fault, StoredJob

PID = 7


class History(Evidence):
    def job(self, *spans, kind="work", pid=PID, **fields):
        """An acknowledged job that ran over each span of seconds, and completed in the last."""
        id = len(self.jobs) + 1
        for began, ended in spans:
            claim = round(began * 1e6)
            self.executions[id].append(Execution(id, claim, pid, began, ended, "returned"))
        args = {"name": f"job-{id}", "key": "k"}
        self.jobs[id] = StoredJob(id, kind, "completed", args, claim, claim, **fields)
        self.acknowledged.append((args["name"], id))
        self.outcomes[id] = 1
        return self.jobs[id]

    @property
    def broken(self):
        return {problem.partition(":")[0] for problem in check(self)}


@pytest.fixture
def history():
    history = History(lease=2)
    history.job((1, 2))
    assert history.broken == set()
    return history


def test_an_acknowledged_job_must_be_stored(history):
    history.acknowledged.append(("vanished", 99))
    assert history.broken == {"lost"}


def test_a_job_must_finish(history):
    history.jobs[1].state = "pending"
    assert history.broken == {"stuck"}


def test_a_job_that_was_rolled_back_must_not_exist(history):
    history.rolled_back.add("job-1")
    assert history.broken == {"invented"}


def test_one_enqueue_must_not_make_two_jobs(history):
    history.job((3, 4)).args["name"] = "job-1"
    history.acknowledged.pop()
    assert history.broken == {"invented"}


def test_a_second_outcome_is_caught(history):
    history.outcomes[1] += 1
    assert history.broken == {"outcome"}


def test_a_result_from_an_earlier_claim_is_caught(history):
    history.jobs[1].last_claim += 1
    assert history.broken == {"outcome"}


def test_an_acknowledged_cancel_must_win(history):
    history.cancelled.add(1)
    assert history.broken == {"outcome"}


@pytest.mark.parametrize(("count", "broken"), [(0, {"effect"}), (1, set()), (2, {"effect"})])
def test_an_effect_happens_exactly_once(history, count, broken):
    history.effects[history.job((3, 4), kind="effect").id] = count
    assert history.broken == broken


@pytest.mark.parametrize(
    ("fault", "broken"),
    [
        (Fault("its worker froze", 10.5, 14, stopped=PID), set()),
        (Fault("its worker died with the outcome unwritten", 16, 16, stopped=PID), set()),
        (Fault("its worker died afterwards", 22, 22, stopped=PID), {"repeated"}),
        (Fault("an outage", 10.5, 14, outage=True), set()),
        (Fault("another worker froze", 10.5, 14, stopped=PID + 1), {"repeated"}),
        (Fault("connections were cut", 10.5, 14, breaks_connections=True), {"repeated"}),
        (Fault("an earlier outage", 3, 6, outage=True), {"repeated"}),
        (Fault("a later outage", 16, 19, outage=True), {"repeated"}),
    ],
    ids=lambda value: getattr(value, "kind", ""),
)
def test_a_repeat_needs_a_fault_that_hit_its_holder(history, fault, broken):
    history.job((10, 11), (20, 21))
    history.faults.append(fault)
    assert history.broken == broken


@pytest.mark.parametrize(("ending", "broken"), [("overtaken", set()), ("raised", {"repeated"})])
def test_a_cut_off_worker_may_commit_a_step_before_its_successor(history, ending, broken):
    job = history.job((10, 15), (13, 14.5), (16, 17))
    successor = history.executions[job.id][1]
    successor.pid, successor.ending = PID + 1, ending
    history.faults.append(Fault("its link was silent", 10.5, 14.4, isolated=PID))
    assert history.broken == broken


def test_a_third_job_in_two_slots_is_caught(history):
    history.job((3, 6), kind="limited")
    history.job((4, 6), kind="limited")
    assert history.broken == set()
    history.job((5, 6), kind="limited")
    assert history.broken == {"concurrency"}


@pytest.mark.parametrize(("per_second", "broken"), [(20, set()), (25, {"rate"})])
def test_a_rate_is_kept(history, per_second, broken):
    for n in range(100):
        history.job((3 + n / per_second, 10), kind="rated")
    assert history.broken == broken


@pytest.mark.parametrize("second", [(3, 4), (5.5, 7)], ids=["earlier", "overlapping"])
def test_a_group_runs_in_order_and_one_at_a_time(history, second):
    history.job((5, 6), group="g")
    history.job(second, group="g")
    assert history.broken == {"order"}


def test_a_parent_waits_for_its_children(history):
    history.job((1, 3), parent=1)
    assert history.broken == {"tree"}


@pytest.mark.parametrize(("finished", "broken"), [(2, set()), (4, {"dependency"})])
def test_a_job_waits_for_its_dependency(history, finished, broken):
    history.jobs[1].finalized_at = finished * 10**6
    history.after[history.job((3, 5)).name] = ["job-1"], "cancel"
    assert history.broken == broken


@pytest.mark.parametrize(
    ("policy", "broken"), [("run", set()), ("cancel", {"dependency", "outcome"})]
)
def test_a_job_runs_after_a_failure_only_if_it_asked_to(history, policy, broken):
    history.jobs[1].state, history.jobs[1].finalized_at = "cancelled", 0
    history.cancelled.add(1)
    history.after[history.job((3, 5)).name] = ["job-1"], policy
    assert history.broken == broken


def test_a_job_that_has_started_must_not_expire(history):
    history.jobs[1].state, history.jobs[1].args["ending"] = "cancelled", "in time"
    assert history.broken == {"outcome"}


@pytest.mark.parametrize(("hooks", "broken"), [(0, {"hook"}), (1, set()), (2, {"invented"})])
def test_a_discard_has_one_hook(history, hooks, broken):
    history.jobs[1].kind, history.jobs[1].state = "hopeless", "discarded"
    for _ in range(hooks):
        history.job((3, 4), kind="mourn").args["job"] = {"id": 1}
        history.acknowledged.pop()
    assert history.broken == broken


@pytest.mark.parametrize(
    ("paths", "broken"),
    [({"job-1"}, set()), ({"job-1", "timed out"}, {"path"}), ({"job-2"}, {"path"})],
)
def test_a_wait_gives_the_same_in_every_replay(history, paths, broken):
    history.jobs[1].args["timeout"], history.paths[1] = 1, paths
    assert history.broken == broken


@pytest.mark.parametrize("read", [[], ["a", "a"]])
def test_a_signal_by_key_must_be_read_once(history, read):
    history.told.add("a")
    history.jobs[1].args["read"] = read
    assert history.broken == {"signal"}


@pytest.mark.parametrize(("stored", "shown"), [(["a", "a"], ["a"]), (["a"], ["half", "a"])])
def test_a_stream_and_its_reader_must_have_the_last_try_once(history, stored, shown):
    job = history.job((3, 4), kind="talk")
    job.args["said"], history.streams[job.id], history.shown[job.id] = ["a"], stored, shown
    assert history.broken == {"stream"}


@pytest.mark.parametrize(
    ("state", "starts", "broken"),
    [
        ("cancelled", [5, 3], set()),
        ("cancelled", [3], {"undo"}),
        ("cancelled", [3, 5], {"undo"}),
        ("completed", [5, 3], {"undo"}),
    ],
)
def test_a_saga_is_undone_in_order_unless_it_completes(history, state, starts, broken):
    history.jobs[1].kind, history.jobs[1].state, history.effects[1] = "saga", state, 2
    history.cancelling.add(1)
    for n, at in enumerate(starts):
        job = history.job((at, at + 1), kind="unbook", finalized_at=(at + 1) * 10**6)
        job.args["name"] = f"job-1 undo {n}"
        history.acknowledged.pop()
    assert history.broken == broken
