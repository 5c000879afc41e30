"""Tests that `use_exact_convolutions` sets and restores the cuDNN precision and determinism flags."""

import subprocess
import sys

PROGRAM = """
from torch.backends import cudnn
from headsweep.state.placement import use_exact_convolutions

for precision in ("tf32", "ieee"):
    cudnn.conv.fp32_precision = precision
    with use_exact_convolutions():
        assert cudnn.deterministic and not cudnn.allow_tf32
    assert (cudnn.deterministic, cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision) == (False, precision, "tf32")
    assert precision == "ieee" or cudnn.allow_tf32
"""


def test_exact_convolutions_restore_the_settings_of_either_precision_api():
    assert subprocess.run([sys.executable, "-c", PROGRAM]).returncode == 0
