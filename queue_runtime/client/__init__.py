"""What producers and workers share: the tasks, connections and listening."""
