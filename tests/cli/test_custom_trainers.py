"""End-to-end tests of custom trainers through the CLI and the Python API, on real Ray and real MLflow."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

import headsweep
from commands import get_mlflow_runs, read_results, read_trial_history, run_cli
from headsweep import InputError
from headsweep.data.loading import load_class
from headsweep.source.pickling import create_class_source
from samples import BEHAVIORS, ROOT, write_behavior_sweep

pytestmark = pytest.mark.extended

PREDICT_SCRIPT = """
import sys, mlflow, numpy
mlflow.set_tracking_uri(sys.argv[1])
print(mlflow.pyfunc.load_model(sys.argv[2]).predict(numpy.eye(int(sys.argv[3]), dtype="float32")).tolist())
"""


def predict_with_mlflow(directory, name, width):
    uri = f"sqlite:///{directory}/runs/mlflow.db"
    arguments = [uri, get_mlflow_runs(uri, name)[1].data.tags["model_uri"], str(width)]
    return torch.tensor(
        json.loads(subprocess.check_output([sys.executable, "-c", PREDICT_SCRIPT, *arguments], cwd=directory))
    )


def test_new_project_supports_debug_run_code_change_and_evaluate(tmp_path):
    run_cli("new", "my project", cwd=tmp_path)
    assert "is not empty" in run_cli("new", "my project", cwd=tmp_path, code=2).stderr
    directory = tmp_path / "my project"
    path, trainer_path = directory / "sweep.yaml", directory / "trainer.py"
    original = trainer_path.read_text()

    def run_sweep(*options, **kwargs):
        return run_cli("run", "sweep.yaml", *options, cwd=directory, **kwargs)

    trainer_path.write_text(
        original.replace("        return nn.Sequential(", "        breakpoint()\n        return nn.Sequential(")
    )
    process = run_sweep("--debug", input="p 6 * 7\nc\n")
    assert "42" in process.stdout and "epoch 10: train_loss" in process.stderr
    assert not (directory / "runs").exists()

    trainer_path.write_text(original)
    assert "Precision: fp32. Executor: trials stacked" in run_sweep("--set", "run_cap=3").stderr
    initial_rows = read_results(directory / "runs/my project")
    assert initial_rows[0]["metrics"]["dev_accuracy"] > 0.8

    trainer_path.write_text(
        "# A comment\n\n" + original.replace('"dev_accuracy"', "'dev_accuracy'").replace("A classifier", "One")
    )
    run_sweep("--set", "run_cap=3")
    trainer_path.write_text(
        original.replace("nn.ReLU()", "nn.ELU(params.alpha)").replace("= 64", "= 64\n        alpha: float = 1")
    )
    assert "--accept-changes" in run_sweep("--set", "run_cap=5", code=2).stderr
    assert "versions of the trainer" in run_sweep("--set", "run_cap=5", "--accept-changes").stdout
    rows = read_results(directory / "runs/my project")
    assert sorted(row["code"] for row in rows) == ["1", "1", "1", "2", "2"]
    assert {row["trial"] for row in rows if row["code"] == "1"} == {row["trial"] for row in initial_rows}
    assert "ReLU" in (directory / "runs/my project/trainer/trainer.py").read_text()
    # The sweep has recorded the code change, so `--accept-changes` is no longer required.
    assert headsweep.check(path, {"storage": directory / "runs"})["precision"] == "fp32"

    # `evaluate` must apply the stored class labels and normalization to a one-class file with reordered columns.
    rows = [line.split(",") for line in (directory / "data.csv").read_text().splitlines()]
    (tmp_path / "other.csv").write_text("\n".join(f"{c},{y},{x}" for x, y, c in rows if c in ("label", "red")))
    trainer = f"{directory}/runs/my project/trainer/trainer.py:Classifier"
    scores = headsweep.evaluate(f"{initial_rows[0]['dir']}/best.pt", tmp_path / "other.csv", trainer=trainer)
    assert scores.set_index("metric").value["dev_accuracy"] > 0.7


def test_package_trainer_in_data_directory_handles_exit_and_missing_metrics(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/models.py").write_text(BEHAVIORS.read_text())
    content = {
        "trainer": "project.models:EdgeCaseTrainer",
        "data": ".",
        "parameters": {"lr": 0.1, "hparam": {"values": [1, 2]}},
    }
    (tmp_path / "sweep.yaml").write_text(json.dumps(content))
    process = run_cli("run", "sweep.yaml", cwd=tmp_path)
    winner, failed = read_results(tmp_path / "runs/sweep")

    line_number = BEHAVIORS.read_text().splitlines().index('            sys.exit("the trainer exited")') + 1
    assert f"SystemExit: the trainer exited ({tmp_path}/project/models.py, line {line_number})" in process.stdout
    assert (failed["status"], failed["epochs"], winner["status"]) == ("failed", 1, "completed")
    assert [epoch["val/hits@3"] is None for epoch in read_trial_history(winner)] == [True, False, False]
    run = get_mlflow_runs(f"sqlite:///{tmp_path}/runs/mlflow.db", "sweep")[2][winner["trial"]]
    assert run.data.metrics["best_val/hits_at_3"] == winner["metrics"]["val/hits@3"]

    weights = torch.load(f"{winner['dir']}/best.pt", weights_only=True)["model"]
    assert torch.allclose(predict_with_mlflow(tmp_path, "sweep", 4), weights["weight"].T + weights["bias"])
    x = torch.randn(7, 4, generator=torch.Generator().manual_seed(2))
    errors = x @ weights["weight"][0] + weights["bias"] - x[:, 0] + x[:, 1]
    assert winner["test"]["test_loss"] == pytest.approx(errors.square().mean().item(), rel=1e-4)
    assert "test" not in failed and "On the test split" in process.stdout

    options = ["--data", ".", "--trainer", "project.models:EdgeCaseTrainer", "--format", "json"]
    scored = run_cli("evaluate", f"{winner['dir']}/best.pt", *options, cwd=tmp_path)
    assert "the split 'dev'" in scored.stderr
    assert json.loads(scored.stdout)[0]["value"] == pytest.approx(winner["metrics"]["dev_loss"])


SCRIPT = """
import torch, headsweep

x = torch.linspace(-1, 1, 300_000)[:, None]  # over the size that Ray sends inline
slope = 3

class Line(headsweep.Trainer):
    def split(self):
        return headsweep.Split(*(torch.utils.data.TensorDataset(x[n::5000]) for n in (0, 1)))

    def model(self, params):
        return torch.nn.Linear(1, 1)

    def loss(self, model, batch, params):
        return (model(batch[0]) - slope * batch[0]).square().mean()

board = headsweep.run({"trainer": Line, "parameters": {"epochs": 20, "batch_size": 8, "lr": {"values": [1e-3, 0.2]}}})
print(board.lr.tolist())
"""


def test_script_class_resumes_until_its_dependencies_change(tmp_path):
    def run_sweep(text):
        (tmp_path / "script.py").write_text(text)
        return subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)

    assert run_sweep(SCRIPT).stdout == "[0.2, 0.001]\n"
    assert predict_with_mlflow(tmp_path, "Line", 1).item() == pytest.approx(3, abs=0.01)
    rerun = run_sweep("# A comment\nunused = 1\n" + SCRIPT)
    assert (rerun.stdout, rerun.stderr) == ("[0.2, 0.001]\n", "")
    assert "the trainer's code was" in run_sweep(SCRIPT.replace("slope = 3", "slope = 4")).stderr


def execute_notebook_cell(text, **variables):
    namespace = {"__name__": "__main__", **variables}
    exec(text, namespace)
    return namespace


def test_notebook_class_reads_reassigned_globals():
    """Check that unpickling a copy of the class leaves the original's methods bound to the notebook's globals.

    This isolation depends on cloudpickle's private class registries.
    """
    cell = execute_notebook_cell(SCRIPT.partition("board =")[0])
    sweep = {"trainer": cell["Line"], "parameters": {"epochs": 1, "lr": 1e-9}}
    before = headsweep.run(sweep, debug=True).dev_loss[0]
    cell["slope"] = 30
    assert headsweep.run(sweep, debug=True).dev_loss[0] > 10 * before


def test_class_containing_secret_is_not_stored(monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "not-a-real-token")
    cell = execute_notebook_cell(SCRIPT.partition("board =")[0].replace("slope = 3", ""), slope="not-a-real-token")
    with pytest.raises(InputError, match=r"\$HUB_TOKEN"):
        create_class_source(cell["Line"])


def test_run_rejects_invalid_trainer_before_any_trial(tmp_path):
    assert "skip_checks: [loss_scale]" in run_cli("run", write_behavior_sweep(tmp_path, "MeanAsSumLoss"), code=2).stderr
    assert not Path(tmp_path, "runs/sweep/trials").exists()


def test_class_pickled_by_other_python_version_is_rejected():
    source = create_class_source(execute_notebook_cell(SCRIPT.partition("board =")[0])["Line"])
    assert load_class(source).__name__ == "Line"
    source.files["trainer.hash"] = b"3.9 0123"
    with pytest.raises(InputError, match=r"stored by Python 3\.9"):
        load_class(source)


def test_tutorial_commands_succeed(tmp_path):
    """Run all commands of docs/tutorial.md in one shell."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    subprocess.run(["bash", "-ec", "".join(blocks)], cwd=tmp_path, env=environment, check=True)
    directory = tmp_path / "my-model"
    labels, predicted = (pd.read_csv(directory / name) for name in ("data.csv", "predictions.csv"))
    assert len(predicted) == 20 and (predicted.prediction == labels.label[:20]).mean() >= 0.85
    assert (directory / "model.onnx").exists() and len(list(directory.glob("runs/my-model/trials/*/best.pt"))) == 1
