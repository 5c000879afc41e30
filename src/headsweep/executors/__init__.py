"""Fast executors for a pack, each verified against the reference executor."""
