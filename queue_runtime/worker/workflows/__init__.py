"""Replay: the calls of a handler that are remembered when it is run again."""
