"""Resolves, snapshots, pickles and imports a trainer's source code."""
