"""The manual's alerting rules, run by Prometheus's own rule tester."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry

from queue_runtime import Call
from queue_runtime.prometheus import Metrics
from tests.support.leases import abandon_all
from tests.support.waiting import eventually

PAGE = Path(__file__).parents[2] / "docs/observability.md"
(RULES,) = re.findall(r"(?ms)^```yaml\n(.*?)^```", PAGE.read_text())

LEADING = {'leader{instance="a"}': "1x60"}
DISCARDS = 'job_outcomes_total{kind="a",outcome="discarded"}'
RESCUES = 'job_rescues_total{queue="q"}'

# A series has one value a minute. Each case says which alert fires at some of the minutes.
CASES = {
    "all is well": (
        {'job_outcomes_total{outcome="completed"}': "_x19 1+1x40", "database_up": "1x60"},
        {15: None, 25: None},
    ),
    "the first discard of a kind": ({DISCARDS: "_x20 1x40"}, {19: None, 21: "Discards", 35: None}),
    "a later discard": ({DISCARDS: "1x19 2x40"}, {19: None, 21: "Discards", 35: None}),
    "as many discards after a restart as before it": (
        {DISCARDS: "1x60", DISCARDS.replace("total", "created"): "5x19 1200x40"},
        {19: None, 21: "Discards", 35: None},
    ),
    "the first rescue": ({RESCUES: "_x20 1x40"}, {19: None, 21: "WorkersDying", 35: None}),
    "a later rescue": ({RESCUES: "1x19 9x40"}, {19: None, 21: "WorkersDying", 35: None}),
    "no worker leads": ({'leader{instance="a"}': "1x19 0x40"}, {19: None, 25: "NoLeader"}),
    "every worker is down": ({'leader{instance="a"}': "1x19 stale"}, {19: None, 25: "NoLeader"}),
    "a change of leader": (
        {'leader{instance="a"}': "1x19 stale", 'leader{instance="b"}': "0x20 1x40"},
        {20: None, 21: None, 25: None},
    ),
    "a backlog": ({"queue_oldest_wait_seconds": "0x19 400x40"}, {19: None, 21: "Backlog"}),
    "an outage": ({"database_up": "1x19 0x40"}, {19: None, 25: "DatabaseDown"}),
}


def rule_test(name, series, firing):
    return {
        "name": name,
        "interval": "1m",
        "input_series": [
            {"series": f"queue_runtime_{metric}", "values": values}
            for metric, values in (LEADING | series).items()
        ],
        "promql_expr_test": [
            {
                "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                "eval_time": f"{minute}m",
                "exp_samples": [{"labels": f'{{alertname="Queue{alert}"}}', "value": 1}]
                * bool(alert),
            }
            for minute, alert in firing.items()
        ],
    }


@pytest.fixture
def promtool(missing):
    return shutil.which("promtool") or missing("promtool was not found; it comes with Prometheus")


def test_each_alert_fires_when_it_should_and_only_then(promtool, tmp_path):
    tests = [rule_test(name, *case) for name, case in CASES.items()]
    (tmp_path / "rules.yml").write_text(RULES)
    (tmp_path / "tests.yml").write_text(json.dumps({"rule_files": ["rules.yml"], "tests": tests}))
    done = subprocess.run(
        [promtool, "test", "rules", "tests.yml"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    tested = {f"Queue{alert}" for _, firing in CASES.values() for alert in firing.values() if alert}
    assert tested == set(re.findall(r"alert: (\w+)", RULES))


async def test_the_rules_name_only_metrics_that_are_exported(db, t):
    await t.runtime.enqueue(Call("lost", max_attempts=1))
    await t.runtime.enqueue(Call("lost"))
    abandon_all(db)
    registry = CollectorRegistry()

    def exported():
        return {sample.name for metric in registry.collect() for sample in metric.samples}

    async with Metrics(registry).watch(t.runtime), t.runtime.worker(poll_interval=0.01):
        await eventually(lambda: set(re.findall(r"queue_runtime_\w+", RULES)) <= exported())
