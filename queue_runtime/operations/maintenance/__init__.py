"""The background work that keeps jobs moving and tables small."""
