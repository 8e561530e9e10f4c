"""Running an operation: its statements, the rows of jobs, its effects and the schema."""
