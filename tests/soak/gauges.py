"""What is measured, and what it means for a measure to level off. Linux only."""

import os
from dataclasses import dataclass
from pathlib import Path
from statistics import median

MB = 1024 * 1024


@dataclass(frozen=True)
class Gauge:
    """From the middle third of a run to the last, it may grow by `share` plus `slack`."""

    name: str
    share: float
    slack: float
    summary: object = median

    def thirds(self, samples):
        values = [sample[self.name] for sample in samples]
        third = len(values) // 3
        parts = values[:third], values[third:-third], values[-third:]
        return [self.summary(part) for part in parts]

    def levels_off(self, samples):
        _, middle, last = self.thirds(samples)
        return last <= middle * (1 + self.share) + self.slack


# Steady growth from nothing would add half. Sizes rise and fall with each vacuum or checkpoint,
# so their peaks are compared.
GAUGES = [
    Gauge("Memory (MB)", 0.02, 0),
    Gauge("Threads", 0, 2),
    Gauge("Open files", 0, 4),
    Gauge("Connections", 0, 3),
    Gauge("Rows", 0.15, 0),
    Gauge("Tables and indexes (MB)", 0.2, 0, max),
    Gauge("WAL (MB)", 0.25, 0, max),
]


def of_processes(pids):
    statuses = [
        dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
        for pid in pids
    ]
    return {
        "Memory (MB)": sum(int(status["VmRSS"].split()[0]) for status in statuses) / 1024,
        "Threads": sum(int(status["Threads"]) for status in statuses),
        "Open files": len(_open_files(pids)),
    }


def cpu_seconds(pids):
    stats = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids]
    return sum(int(stat[11]) + int(stat[12]) for stat in stats) / os.sysconf("SC_CLK_TCK")


def of_sqlite(site, pids):
    wal = Path(f"{site.path}-wal")
    tables = site.sql("SELECT name FROM sqlite_master WHERE type = 'table' AND name <> 'effects'")
    return {
        "Connections": _open_files(pids).count(str(wal)),
        "Rows": _rows(site, tables),
        "Tables and indexes (MB)": site.path.stat().st_size / MB,
        "WAL (MB)": wal.stat().st_size / MB,
    }


def of_postgres(site, pids):
    tables = site.sql("SELECT relid::regclass::text FROM pg_stat_user_tables")
    tables.remove(("effects",))
    size = " + ".join(f"pg_total_relation_size('{table}')" for (table,) in tables)
    ((connections, size, wal),) = site.sql(
        f"""
        SELECT (SELECT count(*) - 1 FROM pg_stat_activity WHERE backend_type = 'client backend'),
            {size}, (SELECT sum(size)::bigint FROM pg_ls_waldir())
        """
    )
    return {
        "Connections": connections,
        "Rows": _rows(site, tables),
        "Tables and indexes (MB)": size / MB,
        "WAL (MB)": wal / MB,
    }


def _rows(site, tables):
    return site.sql("SELECT " + " + ".join(f"(SELECT count(*) FROM {t})" for (t,) in tables))[0][0]


def _open_files(pids):
    return [os.path.realpath(link) for pid in pids for link in Path(f"/proc/{pid}/fd").iterdir()]
