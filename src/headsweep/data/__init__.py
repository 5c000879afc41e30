"""A trainer's datasets, and their batches."""
