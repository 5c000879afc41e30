"""Trainer checks. Each returns the reason why the scores would not be comparable, or None."""
