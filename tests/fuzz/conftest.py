import signal

collect_ignore_glob = [] if hasattr(signal, "SIGPROF") else ["test_*.py"]  # Windows has none
