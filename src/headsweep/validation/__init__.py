"""Checks of a trainer before its first trial."""
