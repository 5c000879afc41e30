"""Computes a checkpoint's outputs for `predict`, `evaluate`, `export` and the MLflow model."""
