"""The SQLite and Postgres drivers: connections, dialects and notifications. No job rules."""
