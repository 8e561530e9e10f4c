"""How the queue, its handlers and its tests use the project's database."""
