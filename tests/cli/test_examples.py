"""Tests that each example trainer reproduces the metrics of the PyTorch script that it was ported from."""

import importlib

import pytest
from huggingface_hub import constants, try_to_load_from_cache

import headsweep
from headsweep.state.rng import derive_weights_seed
from in_process import train_trials
from samples import ROOT, write_sweep

pytestmark = pytest.mark.extended


@pytest.mark.parametrize(
    ("trainer", "epochs", "lr"),
    [("cnn.py:CNN", 3, 0.05), ("lstm.py:LSTM", 6, 0.02), ("backbone.py:Backbone", 2, 0.001)],
)
def test_packed_and_resumed_example_matches_original_script(tmp_path, monkeypatch, trainer, epochs, lr):
    name = trainer.partition(".")[0]
    if name == "backbone" and not try_to_load_from_cache("microsoft/resnet-50", "model.safetensors"):
        pytest.skip("microsoft/resnet-50 is not in the Hugging Face cache. Run `make models`.")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for directory in ("examples", "tests/scripts"):
        monkeypatch.syspath_prepend(ROOT / directory)
    expected = list(importlib.import_module(f"train_{name}").main(derive_weights_seed(0, 0), epochs, lr))
    path = write_sweep(tmp_path, trainer=f"{ROOT}/examples/{trainer}", parameters={"epochs": epochs, "lr": lr})
    train_trials(path, [{"lr": 0.1}, {}], epochs=1)
    history = train_trials(path, [{}])[0][1].history
    for actual, scores in zip(history, expected, strict=True):
        assert {key: actual[key] for key in scores} == pytest.approx(scores, rel=1e-4)
    assert expected[-1]["dev_loss"] < expected[0]["dev_loss"]


def test_minimal_example_is_short_and_converges():
    assert len((ROOT / "examples/line.py").read_text().splitlines()) < 20
    assert headsweep.run(ROOT / "examples/line.yaml", {"parameters.lr": 0.1}, debug=True).dev_loss.min() < 1e-4
