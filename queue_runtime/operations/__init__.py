"""Every database operation, written once for all drivers.

An operation is a generator that yields a statement and is sent its rows, so the same code runs on
our own connections and in the application's transaction. See `storage/operation.py`.
"""
