"""Exceptions, trial records and text utilities that every other package may import."""
