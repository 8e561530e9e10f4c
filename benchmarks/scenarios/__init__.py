"""What is measured. A scenario takes a `Trial`, checks the work, and returns figures by name."""
