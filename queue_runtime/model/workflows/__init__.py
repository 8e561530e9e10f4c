"""The rules of steps, sleeps and waits: what a job remembers between runs of its handler."""
