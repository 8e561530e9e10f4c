"""The worker pool: its loops, and the running of handlers."""
