"""The results file: every round's figures, by `case/database/contender`."""

import json
import statistics
from dataclasses import dataclass

from benchmarks import ROOT

DEFAULT_PATH = ROOT / "benchmarks" / "results.json"


def far_path(path):
    """The far cases have a file of their own, so they can be measured apart, on any machine."""
    return path.with_stem(f"{path.stem}-far")


@dataclass(frozen=True)
class Figure:
    """One measure over the rounds of a case."""

    values: tuple[float, ...]

    @property
    def median(self):
        return statistics.median(self.values)


class NotMeasured(LookupError):
    pass


class TrialFailed(Exception):
    pass


class Results:
    def __init__(self, setup, records):
        self.setup = setup
        self.records = records

    @classmethod
    def load(cls, path):
        return cls(**json.loads(path.read_text())) if path.exists() else cls({}, {})

    def save(self, path):
        content = {"setup": self.setup, "records": dict(sorted(self.records.items()))}
        path.write_text(json.dumps(content, indent=1) + "\n")

    def adopt(self, setup):
        """Figures from other hardware or versions cannot be compared with new ones: drop them."""
        versions = self.setup.get("versions", {})
        differs = any(versions.get(name, now) != now for name, now in setup["versions"].items())
        if self.records and (differs or self.setup["hardware"] != setup["hardware"]):
            print("The stored figures are from other hardware or versions, so they are left out.")
            self.records = {}
        self.setup = setup

    def figure(self, case, database, contender, measure):
        key = f"{case}/{database}/{contender}"
        if key not in self.records:
            raise NotMeasured(key)
        runs = self.records[key]["runs"]
        for run in runs:
            if "error" in run:
                raise TrialFailed(f"{key}: {run['error']}")
        return Figure(tuple(run[measure] for run in runs))
