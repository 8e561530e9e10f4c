"""What a worker does because it is one of many: on one database, or in one process."""
