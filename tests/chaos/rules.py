"""The limits that the tasks declare and the checker enforces."""

SLOTS = 2
RATE = 20
BURST = 5
