"""Child processes for the tasks that have `process=True`."""
