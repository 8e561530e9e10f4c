"""Real faults under a mixed load, and an independent check of what became of every job."""
