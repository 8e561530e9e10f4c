"""Steps, signals, trees of jobs and dependencies."""
