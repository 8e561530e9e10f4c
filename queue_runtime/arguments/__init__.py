"""A handler's signature, and how its arguments and results are encoded and made into keys."""
