"""A job's way through the database: enqueue, claim, complete, and the effects of each."""
