"""The trainer interface and the pack loop. PyTorch only: no Ray and no MLflow."""
