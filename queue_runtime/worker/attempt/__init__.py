"""Running a handler, and turning however it ends into an outcome."""
