"""Tests that the CPU executors match the reference executor's results for the models in trainers/stacked.py."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim.optimizer import register_optimizer_step_post_hook

from headsweep.executors import adam_pack, shared_draws, stack
from headsweep.executors.channels_last import ChannelsLastExecutor
from headsweep.executors.sequential import SequentialExecutor
from headsweep.executors.stack_executor import StackExecutor
from headsweep.executors.stack_update import StackUpdate
from headsweep.training.executor import Executor
from headsweep.validation.trainer_validation import ValidationResult
from in_process import assert_histories_close, train_trials
from samples import ROOT, write_sweep

pytestmark = pytest.mark.extended

CHANGES = [
    {"lr": 0.01, "hparam": 0.1},
    {"lr": 0.02, "hparam": 0.2},
    {"lr": 0.005, "hparam": 0.3},
    {"lr": 0.03, "hparam": 0.1},
]
# Each of the 3 epochs has 7 full batches. The first step of the initial run and of the resumed run is not stacked.
STACKED_STEP_COUNT = 3 * 7 - 2


@pytest.fixture
def executor_pair_runner(tmp_path, monkeypatch):
    """Return a function that yields the trials' (directory, result) pairs for `Executor`, then for `executor`.

    Each executor trains for one epoch, and then resumes from the checkpoint.
    """

    def train_with_both_executors(executor, trainer, behavior):
        path = write_sweep(
            tmp_path, trainer=f"{ROOT}/tests/trainers/stacked.py:{trainer}", parameters={"behavior": behavior}
        )
        for executor_class in (Executor, executor):
            monkeypatch.setattr(
                "headsweep.worker.trainer_runner.validate_trainer",
                lambda *_, executor_class=executor_class: ValidationResult(executor_class),
            )
            train_trials(path, CHANGES, executor_class.__name__, epochs=1)
            yield train_trials(path, CHANGES, executor_class.__name__)

    return train_with_both_executors


@pytest.fixture
def recorded_stack_sizes(monkeypatch):
    """Return a list that records the stack size of each completed training step."""
    sizes, apply = [], StackUpdate.apply_result

    def record_size(self, result, seed):
        sizes.append(len(self.trials))
        apply(self, result, seed)

    monkeypatch.setattr(StackUpdate, "apply_result", record_size)
    return sizes


def assert_results_close(reference_results, executor_results, tolerance=1e-4):
    for (_, expected), (_, actual) in zip(reference_results, executor_results, strict=True):
        assert (expected.status, bool(expected.error)) == (actual.status, bool(actual.error))
        assert_histories_close(expected.history, actual.history, tolerance)


@pytest.mark.parametrize(
    ("trainer", "behavior", "size"),
    [
        *(
            ("StackTrainer", x, 4)
            for x in ("none", "dropout", "swept dropout", "functional dropout", "noise", "batch norm")
        ),
        *(("StackTrainer", x, 4) for x in ("swept buffer", "adam groups", "sgd", "one cycle", "buffer on self")),
        *(
            ("StackTrainer", x, 4)
            for x in ("reads params", "holds params", "closure", "second name", "detached view", "hook")
        ),
        *(("StackTrainer", x, 4) for x in ("reads rate", "transposed weight", "random schedule", "restarts Adam")),
        *(("StackTrainer", x, 4) for x in ("slice of a weight", "copies a weight", "schedule reads a weight")),
        *(("StackTrainer", x, 4) for x in ("wrapped step", "extends a group")),
        ("StackTrainer", "swept slope", 2),
        *(("StepHookTrainer", x, 4) for x in ("none", "dropout")),
    ],
)
def test_stack_matches_the_reference_executor(executor_pair_runner, recorded_stack_sizes, trainer, behavior, size):
    reference_results, executor_results = executor_pair_runner(StackExecutor, trainer, behavior)
    assert recorded_stack_sizes == [size] * STACKED_STEP_COUNT
    assert_results_close(reference_results, executor_results)


@pytest.mark.parametrize(
    ("trainer", "behavior"),
    [
        *(("StackTrainer", x) for x in ("assigns buffer", "host", "rare branch", "numpy noise", "iterator")),
        *(("StackTrainer", x) for x in ("shared generator", "counts", "counts in a closure")),
        *(("StackTrainer", x) for x in ("stateful gradient hook", "attribute on a weight", "host read in backward")),
        *(("StepHookTrainer", x) for x in ("for one step", "new memory")),
    ],
)
def test_unsupported_behavior_falls_back_to_the_reference_executor(executor_pair_runner, trainer, behavior):
    assert_results_close(*executor_pair_runner(StackExecutor, trainer, behavior))


@pytest.mark.parametrize(("behavior", "status"), [("raises", "failed"), ("nan", "diverged")])
def test_trial_failure_does_not_affect_the_rest_of_the_stack(
    executor_pair_runner, recorded_stack_sizes, behavior, status
):
    reference_results, executor_results = executor_pair_runner(StackExecutor, "StackTrainer", behavior)
    assert [result.status for _, result in executor_results] == [None, status, None, None]
    assert (len(recorded_stack_sizes) > 12, recorded_stack_sizes[0], recorded_stack_sizes[-1]) == (True, 4, 3)
    assert_results_close(reference_results, executor_results)


@pytest.mark.parametrize(
    ("behavior", "is_enabled"),
    [
        ("none", True),
        ("dropout", True),
        ("noise", True),
        ("writes through a view at last", None),
        ("writes through data at last", None),
        ("hook at last", None),
        ("aliased dropout at last", True),
        ("view_as at last", True),
        ("noise at last", True),
    ],
)
def test_channels_last_matches_the_reference_executor(executor_pair_runner, monkeypatch, capsys, behavior, is_enabled):
    layouts, forward = [], torch.nn.Conv2d.forward

    def record_layout(module, images):
        # Disable the executor's `TorchFunctionMode`, which would override the result of `is_contiguous`.
        with torch._C.DisableTorchFunction():
            layouts.append(images.is_contiguous())
        return forward(module, images)

    monkeypatch.setattr("torch.nn.Conv2d.forward", record_layout)
    assert_results_close(*executor_pair_runner(ChannelsLastExecutor, "ImageTrainer", behavior))
    # The executor runs one consistency check per trial per worker, and one per epoch.
    check_count = 2 * (len(CHANGES) + is_enabled) if is_enabled is not None else 0
    assert is_enabled is None or layouts.count(False) == check_count + is_enabled * len(CHANGES) * 2 * 3
    assert ("The executor is now" in capsys.readouterr().out) == (is_enabled is None)


def test_shared_random_tensors_are_exact_and_generated_once(executor_pair_runner, monkeypatch):
    counts, draw = [], shared_draws._UniformDraw
    monkeypatch.setattr(shared_draws, "_UniformDraw", lambda count: counts.append(count) or draw(count))
    assert_results_close(*executor_pair_runner(SequentialExecutor, "StackTrainer", "swept dropout"), tolerance=0)
    assert counts.count(8 * 200) == 3 * 7  # Each of the 3 epochs has 7 full batches and a shorter last batch.


@given(st.permutations(range(3)), st.lists(st.floats(0, 1), min_size=2, max_size=3), st.booleans(), st.integers(0, 9))
def test_shared_random_tensors_match_pytorch_in_any_layout(order, rates, is_strided, seed):
    def generate_masks():
        for rate in rates:
            torch.manual_seed(seed)
            yield torch.empty(9, 11, 40)[:, :, :: 1 + is_strided].permute(order).bernoulli_(rate), torch.rand(1)

    expected = list(generate_masks())
    with shared_draws.DropoutMaskCache().patch_kernel():
        torch.testing.assert_close([*generate_masks(), *generate_masks()], expected * 2, rtol=0, atol=0)


def test_dropout_mask_cache_restores_pytorch_kernel(executor_pair_runner):
    list(executor_pair_runner(SequentialExecutor, "StackTrainer", "dropout"))
    assert "aten/bernoulli_.float/CPU" not in torch.library._impls


def test_incorrect_shared_random_tensors_are_rejected(executor_pair_runner, monkeypatch):
    monkeypatch.setattr(shared_draws.DropoutMaskCache, "_fill_from_cache", lambda self, mask, _: mask.fill_(1) is mask)
    assert_results_close(*executor_pair_runner(SequentialExecutor, "StackTrainer", "dropout"), tolerance=0)


@pytest.mark.parametrize(
    ("behavior", "size"),
    [
        *((x, 4) for x in ("none", "dropout", "swept dropout", "fused dropout", "batch norm", "sigmoid", "penalty")),
        *((x, 4) for x in ("sgd", "random schedule")),
        *((x, 2) for x in ("layer norm", "softmax", "mean", "ones")),
    ],
)
def test_trials_of_different_widths_share_a_stack_if_padding_is_exact(
    executor_pair_runner, recorded_stack_sizes, behavior, size
):
    plain, fast = executor_pair_runner(StackExecutor, "MixedWidthTrainer", behavior)
    assert recorded_stack_sizes == [size] * STACKED_STEP_COUNT
    assert_results_close(plain, fast)


def test_stacked_tensors_stay_resident_between_steps(executor_pair_runner, monkeypatch):
    is_resident, apply = [], StackUpdate.apply_result
    monkeypatch.setattr(
        StackUpdate, "apply_result", lambda x, *y: apply(x, *y) or is_resident.append(bool(x.resident_tensors))
    )
    assert_results_close(*executor_pair_runner(StackExecutor, "StackTrainer", "batch norm"))
    assert is_resident.count(False) == 3  # Each epoch's first update is verified without resident tensors.


@given(st.lists(st.sampled_from([0, 1e-6, -0.3, 1, 1e20]), min_size=2, max_size=5), st.booleans(), st.booleans())
def test_batched_adam_matches_pytorch_adam(gradients, is_decoupled, maximizes):
    weights = [torch.ones(3, requires_grad=True) for _ in range(2)]
    options = {"weight_decay": 0.1, "decoupled_weight_decay": is_decoupled, "maximize": maximizes}
    optimizers = [torch.optim.Adam([x], rate, **options) for x, rate in zip(weights, (0.1, 0.01), strict=True)]
    for step, gradient in enumerate(gradients):
        for weight, optimizer in zip(weights, optimizers, strict=True):
            weight.grad = torch.full((3,), float(gradient))
            optimizer.step()
        if step == 0:
            states = [optimizer.state[x] for x, optimizer in zip(weights, optimizers, strict=True)]
            pack = adam_pack.AdamPack(
                [x.param_groups[0] for x in optimizers], [[x.detach() for x in weights]], [states]
            )
        else:
            pack.step([torch.full((2, 3), float(gradient))])
    torch.testing.assert_close(pack.weights[0], torch.stack(weights).detach())


def test_incorrect_batched_adam_is_rejected(executor_pair_runner, monkeypatch, recorded_stack_sizes):
    monkeypatch.setattr(adam_pack.AdamPack, "step", lambda *_: None)
    assert_results_close(*executor_pair_runner(StackExecutor, "StackTrainer", "none"))
    assert len(recorded_stack_sizes) == STACKED_STEP_COUNT


@pytest.mark.parametrize(("first_wrong_run", "rows"), [(0, 1), (0, 3), (14, slice(None))])
def test_incorrect_rows_are_detected_at_stack_creation_or_before_commit(
    executor_pair_runner, monkeypatch, first_wrong_run, rows
):
    run, run_counter = stack.Stack.replay_trace, itertools.count()

    def corrupt_gradient(*arguments):
        result = run(*arguments)
        if next(run_counter) >= first_wrong_run:
            result.outputs[1][rows] *= -1
        return result

    monkeypatch.setattr(stack.Stack, "replay_trace", corrupt_gradient)
    assert_results_close(*executor_pair_runner(StackExecutor, "StackTrainer", "none"))


def test_global_optimizer_hook_runs_at_every_step(executor_pair_runner):
    optimizers = []
    with register_optimizer_step_post_hook(lambda optimizer, *_: optimizers.append(optimizer)):
        list(executor_pair_runner(StackExecutor, "StackTrainer", "none"))
    assert len(optimizers) == 2 * len(CHANGES) * 3 * 8
