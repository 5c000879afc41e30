"""Inspecting, copying and saving the Python state of a user's objects."""
