"""The modules that import MLflow: the mirror, the winner's model and the UI."""
