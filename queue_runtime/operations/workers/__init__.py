"""What the database knows of workers: leases, declarations, crashes, counts and the leader."""
