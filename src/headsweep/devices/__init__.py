"""A worker's device, and the other ranks of its group."""
