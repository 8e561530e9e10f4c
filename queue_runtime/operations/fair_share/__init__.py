"""Letting the keys of a queue take turns."""
