"""What a new release must keep: stored data, and public names."""
