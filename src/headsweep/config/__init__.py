"""The sweep file and its search space."""
