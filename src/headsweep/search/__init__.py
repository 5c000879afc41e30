"""Samplers, which select the configurations to train, and pruners, which stop them early."""
