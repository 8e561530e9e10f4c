"""The behaviour suite on other versions of everything, on uvloop, and through PgBouncer."""
