"""The built-in trainers, which use only the public interface that custom trainers use."""
