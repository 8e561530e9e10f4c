"""What a job is and the rules that it obeys. Nothing here does I/O or reads a clock."""
