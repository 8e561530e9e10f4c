"""The benchmark suite. `python -m benchmarks --help` runs it; docs/performance.md explains it."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
