"""Why a job waits: one module for each reason, and their registry."""
