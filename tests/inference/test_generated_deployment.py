"""Tests on generated trainers: each deployment format must reproduce the dev score or raise `InputError`.

The environment variable DEPLOYMENT_SEEDS sets the seed range. For example, 0:60 runs seeds 0 to 59.
"""

import os
import random
from textwrap import indent

import numpy as np
import onnxruntime
import pytest
import torch

import headsweep
from commands import load_mlflow_model
from headsweep import InputError
from in_process import train_and_store_sweep
from samples import write_sweep

SEEDS = range(*map(int, os.environ.get("DEPLOYMENT_SEEDS", "0:9").split(":")))
# Each value is (arguments of the model call, input names of the exported model, expected error message).
INPUTS = {
    "one": ("batch['x']", ["input"], None),
    "cast and reshaped": ("batch['wide'].float().flatten(1)", ["input"], None),
    "positional": ("batch['x'], batch['mask']", ["x", "mask"], None),
    "keywords with labels": ("x=batch['x'], mask=batch['mask'], labels=batch['y']", ["x", "mask"], None),
    "constant": ("batch['x'], offset=2.0", ["input"], None),
    "scaled outside": ("batch['x'] / 2", [], "argument `x` is computed outside the model"),
    "rarely clamped": ("batch['x'].clamp(-9, 9)", [], "argument `x` is computed outside the model"),
    "permuted": ("batch['wide'].transpose(1, 2).float().transpose(1, 2).reshape(-1, 4)", ["input"], None),
    "Python value": ("batch['x'], offset=len(batch['x']) / 100", [], "depend on the batch in Python"),
}
# Each value is (callable that `measure` calls, statements before that call, expected error message).
MODULES = {
    "model": ("model", "", None),
    "average on the trainer": ("self.average", "", None),
    "average inside the model": ("model.average", "", None),
    "method": ("model.predict", "", None),
    "average beside the raw model": ("self.average", "model(batch['x'])", None),
    "swapped weights": ("partial(call_with_weights, model, self.average)", "", "does not give the outputs"),
    "ensemble": ("partial(call_both, model, self.average)", "", "combines several calls"),
}
# Each value is (return value of `forward`, expression that selects the prediction, exported output name).
OUTPUTS = {
    "tensor": ("prediction", "output", None),
    "tuple": ("hidden, prediction", "output[1]", "output_1"),
    "mapping": ("{'hidden': hidden, 'prediction': prediction}", "output['prediction']", "prediction"),
    "mapping with a loss": ("{'loss': prediction.mean(), 'prediction': prediction}", "output['prediction']", None),
}
TEMPLATE = """
import copy
from functools import partial

import torch
from torch import nn
from torch.utils._pytree import tree_map

import headsweep

GENERATOR = torch.Generator().manual_seed(0)
X, MASK = torch.randn(60, 4, generator=GENERATOR), (torch.rand(60, 4, generator=GENERATOR) > 0.3).long()
Y = (X * MASK).sum(1, keepdim=True)

def call_with_weights(model, source, *args, **kwargs):
    return torch.func.functional_call(model, dict(source.named_parameters()), args, kwargs)

def call_both(first, second, *args, **kwargs):
    return tree_map(lambda a, b: (a + b) / 2, first(*args, **kwargs), second(*args, **kwargs))

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 3), nn.Linear(3, 1)
    def forward(self, x, mask=None, labels=None, offset=0.0):
        hidden = self.first(x if mask is None else x * mask).tanh()
        prediction = self.last(hidden) + offset
        return {returned}
    def predict(self, x, mask=None, labels=None, offset=0.0):
        return self(x * 1.5, mask, labels, offset)

class Generated(headsweep.Trainer):
    metrics = {{"dev_error": headsweep.Metric()}}
    default_metric = "dev_error"
    def split(self):
        rows = [{{"y": y, "x": x, "mask": m, "wide": x.double().view(2, 2)}} for x, m, y in zip(X, MASK, Y)]
        return headsweep.Split(rows[:40], rows[40:])
    def model(self, params):
        model = Net()
        average = copy.deepcopy(model).requires_grad_(False)
        {holder}.average = average
        return model
    def loss(self, model, batch, params):
        output = model(batch["x"], batch["mask"])
        return ({selected} - batch["y"]).square().mean()
    def after_step(self, model, params, step):
        for average, weight in zip({holder}.average.parameters(), model.parameters()):
            average.lerp_(weight, 0.1)
    def measure(self, model, batch, params):
{preamble}
        output = {module}({arguments})
        return {{"dev_error": ({selected} - batch["y"]).abs()[:, 0]}}
"""


def generate_trainer(seed):
    """Return (source, input names, output name, expected errors). Consecutive seeds cover all inputs and modules."""
    arguments, input_names, input_failure = list(INPUTS.values())[seed % len(INPUTS)]
    module, preamble, module_failure = list(MODULES.values())[(3 * seed + 1) % len(MODULES)]
    returned, selected, output_name = random.Random(seed).choice(list(OUTPUTS.values()))
    average_owner, preamble = "model" if module == "model.average" else "self", indent(preamble, " " * 8)
    fields = {"returned": returned, "selected": selected, "module": module, "arguments": arguments}
    failures = [cause for cause in (input_failure, module_failure) if cause]
    return TEMPLATE.format(holder=average_owner, preamble=preamble, **fields), input_names, output_name, failures


@pytest.mark.parametrize("seed", SEEDS)
def test_deployed_formats_reproduce_dev_score(tmp_path, monkeypatch, seed):
    source, input_names, output_name, failures = generate_trainer(seed)
    (tmp_path / "generated.py").write_text(source)
    path = write_sweep(
        tmp_path, trainer="generated.py:Generated", parameters={"epochs": 2, "batch_size": 8, "lr": 0.05}
    )
    deployment, directory = headsweep.check(path)["deployment"], train_and_store_sweep(path, [{}])
    if failures:
        assert deployment.startswith("not possible") and "`predictor`" in deployment
        for deploy in (
            lambda: headsweep.predict(path, "example", tmp_path / "out.npz"),
            lambda: headsweep.export(path, tmp_path / "model.onnx"),
            lambda: load_mlflow_model(directory, monkeypatch),
        ):
            with pytest.raises(InputError, match="|".join(failures)):
                deploy()
        return

    namespace = {}
    exec(source, namespace)
    arrays = {"input": namespace["X"], "x": namespace["X"], "mask": namespace["MASK"]}
    inputs = {name: arrays[name][40:].numpy() for name in input_names}
    np.savez(tmp_path / "inputs.npz", **inputs)
    predictions = {}
    headsweep.predict(path, tmp_path / "inputs.npz", tmp_path / "out.npz")
    predictions["predict"] = np.load(tmp_path / "out.npz")[output_name or "prediction"]
    headsweep.predict(path, "example", tmp_path / "all.npz")
    predictions["predict through split"] = np.load(tmp_path / "all.npz")[output_name or "prediction"][40:]
    assert list(headsweep.export(path, tmp_path / "model.onnx")) == input_names
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    predictions["onnx"] = session.run([output_name or "output"], inputs)[0]
    headsweep.export(path, tmp_path / "model", "pt2")
    with (tmp_path / "model").open("rb") as file:
        output = torch.export.load(file).module()(*map(torch.from_numpy, inputs.values()))
    predictions["pt2"] = (output[{"output_1": 1}.get(output_name, output_name)] if output_name else output).detach()
    output = load_mlflow_model(directory, monkeypatch).predict(inputs if len(inputs) > 1 else inputs["input"].tolist())
    predictions["mlflow"] = output[output_name] if output_name else output
    errors = {name: np.abs(np.asarray(x) - namespace["Y"][40:].numpy()).mean() for name, x in predictions.items()}
    errors["evaluate"] = headsweep.evaluate(path, "example").set_index("metric").value["dev_error"]
    assert errors == pytest.approx(dict.fromkeys(errors, headsweep.results(path).dev_error[0]), rel=1e-4)
