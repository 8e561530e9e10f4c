"""Numbered SQL migrations, in a folder for each dialect."""
