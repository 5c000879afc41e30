"""The frozen stage: a backbone that runs once for each example, and its cached output."""
