"""`python -m queue_runtime`."""

from queue_runtime.cli import main

if __name__ == "__main__":
    main(prog_name="queue-runtime")
