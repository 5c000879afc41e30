"""Worker groups on Ray Train, and the adapter to Ray Tune."""
