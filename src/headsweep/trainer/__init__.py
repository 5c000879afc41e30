"""The interface that a trainer implements."""
