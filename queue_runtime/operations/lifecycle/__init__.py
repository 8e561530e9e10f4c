"""A job's way from its enqueue to its outcome."""
