"""Tests of the trainers that `check` and `run` reject or accept, and of the hints in the error messages."""

import re

import pytest
import torch

import headsweep
from headsweep import InputError
from headsweep.devices.hardware import Hardware
from in_process import train_trials
from samples import BEHAVIORS, make_contract_case, write_behavior_sweep, write_sweep

pytestmark = pytest.mark.extended

SWEPT_PARAMETER = {"hparam": {"values": [0.1, 1]}}


@pytest.mark.parametrize(
    ("name", "parameters", "cause", "check"),
    [
        ("MeanAsSumLoss", {}, "the first of a pair must be a sum", "loss_scale"),
        ("SumAsMeanLoss", {}, "a sum over the batch as if it were a mean", "loss_scale"),
        ("ScaledLoss", SWEPT_PARAMETER, "differs when hparam changes", "dev_loss"),
        ("ParameterizedLossModule", SWEPT_PARAMETER, "differs when hparam changes", "dev_loss"),
        ("ValidTrainer", SWEPT_PARAMETER, "nothing reads the swept hparam", "unread_parameters"),
        ("DuplicateLearningRate", {"learning_rate": {"values": [0.1, 0.2]}}, "Did you mean lr?", "unread_parameters"),
        ("OptimizerWeightMismatch", {}, "none of the optimizer's weights gets a gradient", "gradients"),
        ("GlobalNetwork", {}, "every trial the same layers", "shared_state"),
        ("GlobalStepCounter", {}, "They all share behaviors.SEEN['steps']", "shared_state"),
        ("ClosureState", {}, "resumes from its checkpoint gets a different loss", "shared_state"),
        ("SharedIterator", {}, "share the iterator self.extra", "shared_state"),
        ("HardExampleMining", {}, "each trial changes its own self.hardness", "shared_state"),
        ("PartialCheckpoint", {}, "best.pt would not be the scored model", "checkpoint"),
    ],
)
def test_validation_error_names_cause_and_check_to_skip(tmp_path, name, parameters, cause, check):
    path = write_behavior_sweep(tmp_path, name, parameters=parameters)
    for operation in (headsweep.check, lambda path: train_trials(path, [{}])):
        with pytest.raises(InputError, match=re.escape(cause)) as exception_info:
            operation(path)
        assert f"skip_checks: [{check}]" in str(exception_info.value)
    assert headsweep.check(path, {"skip_checks": [check]})["precision"] == "fp32"


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("UnreducedLoss", "one scalar tensor"),
        ("MultiColumnMetric", "not one value per example"),
        ("ManualLearningRateDecay", "Return your scheduler from `scheduler("),
        ("PlateauModeMismatch", 'mode="min"'),
        ("RaggedExamples", "define `loader(dataset, params, training)`"),
        ("StreamWithoutLoader", "IterableDataset, which needs `loader("),
        ("LoadersInSplit", "build loaders in `loader("),
        ("RandomDevSampler", "each of the 11 dev examples once"),
        ("PersistentLoaderWorkers", "Set persistent_workers=False"),
        ("StatefulLoader", "changes self.epoch at each call"),
        ("DistributedSamplerLoader", "needs no DistributedSampler"),
        ("InputGradientLoss", "@torch.enable_grad()"),
        ("DatasetSetInModel", "Set up the dataset in `loader("),
    ],
)
def test_unsupported_trainer_error_includes_hint(tmp_path, name, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        headsweep.check(write_behavior_sweep(tmp_path, name))


def test_shape_error_reports_user_file_and_line(tmp_path):
    with pytest.raises(InputError, match="shapes cannot be multiplied") as exception_info:
        headsweep.check(write_behavior_sweep(tmp_path, "InputWidthMismatch"))
    line_number = int(re.search(rf"{BEHAVIORS}, line (\d+)", str(exception_info.value))[1])
    assert "model(batch[0])" in BEHAVIORS.read_text().splitlines()[line_number - 1]


@pytest.mark.parametrize("name", ["ScaledTrainingLoss", "DeferredParameterRead", "DatasetSetInLoader"])
def test_training_only_parameter_passes_validation(tmp_path, name):
    assert (
        headsweep.check(write_behavior_sweep(tmp_path, name, parameters=SWEPT_PARAMETER))["search"]
        == "grid over hparam"
    )


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("MaskedMeanLoss", "when workers shard it"),
        ("MaskedTrainingLoss", "when workers shard it"),
        ("TopKLoss", "when workers shard it"),
        ("UnmaskedPadding", "Padding must be masked"),
        ("ContrastiveLoss", "when workers shard it"),
        ("RunningMeanState", "writes to self.seen"),
        ("CrossBatchState", "writes to self.last"),
    ],
)
def test_shard_dependent_trainers_are_rejected_only_with_multiple_workers(tmp_path, name, cause):
    path = write_behavior_sweep(tmp_path, name)
    headsweep.check(path)
    with pytest.raises(InputError, match=cause):
        headsweep.check(path, {"resources.workers": 2, "resources.gpus_per_worker": 0})


def test_steps_may_be_skipped_by_dropping_their_gradients(tmp_path):
    assert headsweep.check(write_behavior_sweep(tmp_path, "SkippedInitialSteps"))["precision"] == "fp32"


@pytest.mark.parametrize("hparam", [0.001, 0.1, 10])
def test_stochastic_loss_is_accepted_with_multiple_workers(tmp_path, hparam):
    path = write_behavior_sweep(
        tmp_path, "StochasticLoss", parameters={"hparam": hparam}, resources={"workers": 2, "gpus_per_worker": 0}
    )
    assert headsweep.check(path)["precision"] == "fp32"


@pytest.mark.parametrize(("native", "built_in"), [(True, "bf16"), (False, "fp32")])
def test_auto_precision_is_bf16_only_if_trainer_opts_in(tmp_path, monkeypatch, native, built_in):
    monkeypatch.setattr(Hardware, "native_bf16", native)
    assert headsweep.check(write_behavior_sweep(tmp_path, "ValidTrainer"))["precision"] == "fp32"
    assert headsweep.check(write_behavior_sweep(tmp_path, "ValidTrainer", precision="bf16"))["precision"] == "bf16"
    for name in ("confhead", "uncertainty", "regressor"):
        summary = headsweep.check(write_sweep(tmp_path / name, **make_contract_case(name, tmp_path / name)[0]))
        assert summary["precision"] == built_in


def test_all_unknown_parameters_are_reported_in_one_error(tmp_path):
    with pytest.raises(InputError, match=r"(?s)learning_rate.*momentum.*optimiser"):
        headsweep.check(
            write_behavior_sweep(
                tmp_path, "ValidTrainer", parameters={"learning_rate": 1, "momentum": 1, "optimiser": 1}
            )
        )


def test_module_level_argument_parser_is_reported(tmp_path):
    (tmp_path / "script.py").write_text("import argparse\n\narguments = argparse.ArgumentParser().parse_args()\n")
    with pytest.raises(InputError, match=r"script\.py, line 3 parses the command line"):
        headsweep.check(write_sweep(tmp_path, trainer="script.py:Any"))


def test_check_preserves_caller_rng_state(tmp_path):
    before = torch.get_rng_state()
    headsweep.check(write_behavior_sweep(tmp_path, "ValidTrainer"))
    assert torch.equal(torch.get_rng_state(), before)
