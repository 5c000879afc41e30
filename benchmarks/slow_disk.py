"""Simulated network storage: one shared link with a fixed bandwidth, and a log of the bytes transferred."""

import fcntl
import os
import time

BYTES_PER_SECOND = 2e6


def simulate_slow_read(path):
    size = os.path.getsize(path)
    with open(os.environ["BYTES_READ"], "a") as log_file:
        fcntl.flock(log_file, fcntl.LOCK_EX)
        time.sleep(size / BYTES_PER_SECOND)
        print(size, file=log_file)
