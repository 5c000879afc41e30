"""The process that trains packs, which imports neither Ray nor MLflow."""
