"""Code that depends on Ray's private names."""
