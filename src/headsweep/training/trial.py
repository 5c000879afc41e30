"""One trial's trainer, model, optimizer and scheduler, and the reference step that defines how they train."""

import inspect
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from itertools import accumulate
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from headsweep.core.call_tracker import call_tracker
from headsweep.core.errors import InputError, TrainerContractError
from headsweep.core.outcomes import Failed, Outcome, OutOfMemory
from headsweep.core.records import Epoch, Trial
from headsweep.core.redaction import sanitize_text
from headsweep.core.user_code import format_user_error
from headsweep.data.batches import DataState
from headsweep.devices.hardware import is_out_of_memory, limit_weight_memory
from headsweep.devices.process_group import ProcessGroup
from headsweep.state.clone import get_methods
from headsweep.state.modes import set_train_mode, use_eval_mode
from headsweep.state.object_graph import find_objects, format_member_path
from headsweep.state.placement import find_host_tensors, move_modules, move_tensors
from headsweep.state.rng import RngState, derive_weights_seed, seed_global_generators
from headsweep.state.snapshot import StateSnapshot
from headsweep.state.tensors import ATOMIC_TYPES, collect_tensors, count_examples, to_device
from headsweep.trainer.base import is_overridden
from headsweep.training.context import WorkerContext
from headsweep.training.flops import count_flops
from headsweep.training.rnn_dropout import create_rnn_mode
from headsweep.training.scoring import measure_batch, to_sum_and_count


class TrialState:
    def __init__(self, context: WorkerContext, trial: Trial, precision: str, params: Any = None) -> None:
        self.context, self.trial, self.precision = context, trial, precision
        self.params = params or context.trainer.Params(**trial.params)
        self.history: list[Epoch] = []
        self.loss_log: list[dict[str, Any]] = []
        """The mean train loss of each logging interval."""
        self.published_counts = 0, 0
        """The counts of epochs and loss log entries that this process has written to the trial's files."""
        self.best: Epoch | None = None
        """The best epoch among those written to the trial's history file."""
        self.model_sizes: dict[str, float] = {}
        """The model's `weights` and `flops` metrics. Each is present only if the objective uses it."""
        self.step_count = 0
        self.execution_seconds = 0.0
        """The time that this trial's own code has run in the current epoch."""
        self._has_moved_host_tensors = False
        self.rng_state: RngState = {}
        self.data_state = DataState()
        self.failure: Outcome | None = None
        self.term_count = torch.zeros((), device=context.device)
        """The number of terms in this rank's last loss."""
        self.loss_totals = [torch.zeros((), dtype=torch.float64, device=context.device) for _ in range(2)]
        """This rank's loss sum and term count in the current logging interval."""

    def build_components(self) -> None:
        context = self.context
        self.batch_sizes = context.train.get_batch_sizes(self.params, context.get_order_seed(self.trial.replicate))
        self.largest_batch = max(self.batch_sizes[0])
        steps = sum(len(sizes) - self.should_skip_batch(sizes[-1]) for sizes in self.batch_sizes)
        self._has_epoch_schedule = context.trainer.scheduler_interval == "epoch"
        steps = self.params.epochs if self._has_epoch_schedule else steps
        with context.generators.use_state(self.rng_state):
            self.build_model()
            self._move_required_host_tensors()
            self.optimizer = self.methods.optimizer(self.model, self.params)
            if not isinstance(self.optimizer, torch.optim.Optimizer):
                actual = type(self.optimizer).__name__
                raise TrainerContractError(f"`optimizer` must return one torch optimizer, not a {actual}.")
            self.scheduler = self.methods.scheduler(self.optimizer, self.params, steps)
        metrics = context.objective.metric_names[1:]
        self.model_sizes = {
            name: self._measure_model_size(name) for name in metrics if name not in self.trainer.metrics
        }
        self._check_plateau_mode()
        self._require_data_unchanged(self.initial_snapshot)
        closure = inspect.signature(type(self.optimizer).step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is closure.empty
        self.require_supported_worker_count(context.ranks.size)
        nodes = find_objects({"self": self.trainer}, self.copy.is_shared)
        tensors = (node.value for node in nodes if not self.copy.is_shared(node) and isinstance(node.value, Tensor))
        self._trainer_weights = [tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf]
        self.has_custom_zero_grad = type(self.optimizer).zero_grad is not torch.optim.Optimizer.zero_grad
        """Whether the optimizer overrides `zero_grad`, which may accumulate gradients over several steps."""
        self.collect_weights()
        excluded_ids = {id(self.optimizer.state), id(self.optimizer.param_groups), id(self.optimizer.defaults)}
        self.snapshot = StateSnapshot(
            {"model": self.model, "self": self.trainer, "optimizer": self.optimizer, "scheduler": self.scheduler},
            lambda node: id(node.value) in excluded_ids or self.copy.is_shared(node),
            stored={id(tensor) for tensor in self.model.state_dict(keep_vars=True).values()},
        )

    def build_model(self) -> None:
        context = self.context
        self.copy = context.trainers.copy()
        self.trainer = self.copy.value
        self.methods = get_methods(self.trainer)
        self.uses_pieces = is_overridden(self.trainer, "pieces")
        self.initial_snapshot = StateSnapshot({"self": self.trainer}, self.copy.is_shared, contents=False)
        seed_global_generators(derive_weights_seed(context.seed, self.trial.replicate))
        with limit_weight_memory():
            model = self.methods.model(self.params)
        if not isinstance(model, nn.Module):
            actual = type(model).__name__
            raise TrainerContractError(f"`model` must return one nn.Module, not a {actual}. Try nn.ModuleDict.")
        self.model = move_modules(self.trainer, model, context.device)
        if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
            # A forward pass initializes lazy modules from the weights' seed, so all ranks get equal weights.
            rng_state = context.generators.get_states()
            batch = self.sample_batch(2)[0]
            context.generators.set_states(rng_state)
            with torch.no_grad(), use_eval_mode(model):
                self.methods.loss(model, batch, self.params)
        self.copy.unshare_storage(model)
        self._rnn_mode = create_rnn_mode(model, context.device)

    def _move_required_host_tensors(self) -> None:
        """Move CPU tensor attributes, such as class weights, to the device if a test batch raises RuntimeError."""
        context = self.context
        shared_tensors = find_host_tensors(context.device, context.trainer)
        if not (tensors := find_host_tensors(context.device, self.trainer, self.model)):
            return
        with context.generators.preserve_states(), context.generators.use_state({}):
            scratch_trial = self._build_scratch_trial()
            try:
                batch, size = scratch_trial.sample_batch(2)
            except RuntimeError:
                move_tensors(shared_tensors, context.device)
                batch, size = scratch_trial.sample_batch(2)
            try:
                with use_eval_mode(scratch_trial.model):
                    measure_batch(scratch_trial.trainer, scratch_trial.model, lambda: batch, size, self.params)
            except RuntimeError:
                self._has_moved_host_tensors = True
                move_tensors(tensors, context.device)
            except Exception:  # `measure` need not support a training batch.
                return

    def sample_batch(self, size: int) -> tuple[Any, int]:
        """Return a prepared train batch of up to `size` examples, and its actual size."""
        context, examples = self.context, self.context.train.sample_examples(self.params, True)
        batch = examples.create_batch(range(min(size, len(examples))))
        batch = batch._replace(shard=to_device(batch.shard, context.device))
        inputs = context.prepare_inputs(batch, 0, [self.params], [0], "fp32", ProcessGroup())
        return inputs and inputs.get_batch(0), batch.size

    def _measure_model_size(self, name: str) -> float:
        if name == "weights":
            return sum(weight.numel() for weight in self.model.parameters())
        with self.context.generators.use_state({}):
            scratch_trial = self._build_scratch_trial()
            batch, size = scratch_trial.sample_batch(2)
            with use_eval_mode(scratch_trial.model), count_flops() as counter:
                for piece in scratch_trial.methods.pieces(batch):
                    scratch_trial.compute_loss(piece)
        return counter.get_total_flops() / size

    def _build_scratch_trial(self) -> "TrialState":
        """Build a scratch copy of this trial, for a forward pass that may mutate the model."""
        scratch_trial = TrialState(self.context, self.trial, self.precision, self.params)
        scratch_trial.build_model()
        if self._has_moved_host_tensors:
            device = self.context.device
            move_tensors(find_host_tensors(device, scratch_trial.trainer, scratch_trial.model), device)
        return scratch_trial

    def start_training(self) -> None:
        set_train_mode(self.model, self.find_gradient_paths)

    def find_gradient_paths(self) -> set[str]:
        """Return the names of the modules that a gradient passes through, cached by the model's structure."""
        trainable = [name for name, weight in self.model.named_parameters() if weight.requires_grad]
        key = *(name for name, _ in self.model.named_modules()), *trainable
        if key not in (cache := self.context.gradient_paths):
            with self.context.generators.preserve_states(), self.context.generators.use_state({}):
                cache[key] = self._build_scratch_trial()._trace_gradient_paths(set(trainable))
        return cache[key]

    def _trace_gradient_paths(self, trainable: set[str]) -> set[str]:
        """Return the modules that the gradients of `trainable` pass through. The forward pass may mutate `self`."""
        paths: set[str] = set()

        def record_path(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
            if any(tensor.requires_grad for tensor in collect_tensors(output)):
                paths.update(accumulate(name.split("."), lambda parent, child: f"{parent}.{child}"), [""])

        for name, weight in self.model.named_parameters():
            weight.requires_grad_(name in trainable)
        for name, module in self.model.named_modules():
            module.register_forward_hook(partial(record_path, name))
        with torch.enable_grad():
            self.model.train()
            self.compute_loss(next(iter(self.methods.pieces(self.sample_batch(2)[0]))))
        return paths

    def require_supported_worker_count(self, workers: int) -> None:
        if self.needs_closure and workers > 1:
            raise TrainerContractError(f"{type(self.optimizer).__name__} requires a closure. Set `workers: 1`.")

    def _check_plateau_mode(self) -> None:
        objective = self.context.objective
        if isinstance(self.scheduler, ReduceLROnPlateau) and not objective.goal.startswith(self.scheduler.mode):
            raise TrainerContractError(
                f"ReduceLROnPlateau is stepped on {objective.metric}, which the sweep {objective.goal}s. "
                f'Pass mode="{objective.goal[:3]}".'
            )

    def should_skip_batch(self, size: int) -> bool:
        """Return whether to skip an epoch's last batch, which has `size` examples.

        It is skipped if a rank would get a single example and the model cannot train on a batch of one.
        """
        return size < min(self.largest_batch, 2 * self.context.ranks.size) and not self._supports_single_example

    @cached_property
    def _supports_single_example(self) -> bool:
        """Whether the model trains on a batch of one example. A model with BatchNorm does not."""
        with self.context.generators.use_state({}):
            scratch_trial = self._build_scratch_trial()
            scratch_trial.start_training()
            try:
                batch = next(iter(scratch_trial.methods.pieces(scratch_trial.sample_batch(1)[0])))
                loss = scratch_trial.compute_loss(batch)
                return bool(to_sum_and_count(loss, 1)[0].isfinite())
            except Exception:
                return False

    def collect_weights(self) -> None:
        """Set `weights` to the trainable tensors of the trainer and all parameters of the model and the optimizer."""
        optimized = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        self.weights = list(dict.fromkeys([*self.model.parameters(), *optimized, *self._trainer_weights]))
        self._weights_to_clear = list(set(self.weights) - set(optimized)) if self.has_custom_zero_grad else self.weights
        self._group_count = len(self.optimizer.param_groups)

    @property
    def memory_bytes(self) -> int:
        """The estimated size in bytes of the parameters, buffers, gradients and AdamW moment estimates."""
        modules = [self.model, *(value for value in vars(self.trainer).values() if isinstance(value, nn.Module))]
        tensors = {tensor for module in modules for tensor in (*module.parameters(), *module.buffers())}
        return sum(tensor.numel() * tensor.element_size() * (1 + 3 * tensor.requires_grad) for tensor in tensors)

    def compute_loss(self, batch: Any) -> Any:
        with self._rnn_mode:
            return self.methods.loss(self.model, batch, self.params)

    def compute_gradients(self, batch: Any, size: int) -> Tensor:
        """Compute the gradients of the mean loss on `batch`, and return the loss sum. An empty shard is None."""
        for weight in self._weights_to_clear:
            weight.grad = None
        if self.has_custom_zero_grad:
            self.optimizer.zero_grad()
        self.term_count.zero_()
        if batch is None:
            return torch.zeros_like(self.term_count)
        if self.uses_pieces:
            return self._accumulate_piece_gradients(batch)
        with self._create_autocast_context():
            loss = self.compute_loss(batch)
        total, count = to_sum_and_count(loss, size)
        (loss if isinstance(loss, Tensor) else total / get_safe_divisor(count)).backward()
        self.term_count.add_(count)
        return total.detach()

    def _accumulate_piece_gradients(self, batch: Any) -> Tensor:
        loss_sum: Any = 0
        accumulating_weights = self.weights if self.has_custom_zero_grad else ()
        accumulated = {weight: weight.grad for weight in accumulating_weights if weight.grad is not None}
        for weight in accumulated:
            weight.grad = None
        for piece in self.methods.pieces(batch):
            previous_gradients = [weight.grad for weight in self.weights]
            with self._create_autocast_context():
                loss = self.compute_loss(piece)
            for weight, gradient in zip(self.weights, previous_gradients, strict=True):
                if weight.grad is not gradient:  # A zero_grad() in `loss` must not discard earlier gradients.
                    weight.grad = gradient
            total, count = to_sum_and_count(loss, count_examples(piece) if isinstance(loss, Tensor) else 0)
            total.backward()
            loss_sum = loss_sum + total.detach()
            self.term_count.add_(count)
        if gradients := [weight.grad for weight in self.weights if weight.grad is not None]:
            torch._foreach_div_(gradients, get_safe_divisor(self.term_count))
        for weight, gradient in accumulated.items():
            weight.grad = gradient if weight.grad is None else gradient + weight.grad
        return loss_sum

    def accumulate_loss(self, total: Tensor) -> None:
        self.loss_totals[0].add_(total)
        self.loss_totals[1].add_(self.term_count)

    def call_before_step(self) -> None:
        if is_overridden(self.trainer, "before_step"):
            with torch.no_grad():
                self.methods.before_step(self.model, self.params)

    def update_weights(self) -> None:
        """Step the optimizer. The gradients must already be averaged over all ranks."""
        self.call_before_step()
        self.optimizer.step()

    def step_with_closure(self, batch: Callable[[], Any], size: int) -> None:
        is_recorded = False

        def closure() -> Tensor:
            nonlocal is_recorded
            total = self.compute_gradients(batch(), size)
            if not is_recorded:
                is_recorded = True
                self.accumulate_loss(total)
            self.call_before_step()
            return total / get_safe_divisor(self.term_count)

        self.optimizer.step(closure)  # type: ignore[arg-type]

    def step_scheduler(self) -> None:
        if not (self.scheduler is None or self._has_epoch_schedule or isinstance(self.scheduler, ReduceLROnPlateau)):
            self.scheduler.step()

    def finish_step(self) -> None:
        self.step_scheduler()
        if is_overridden(self.trainer, "after_step"):
            with torch.no_grad():
                self.methods.after_step(self.model, self.params, self.step_count)
        self.step_count += 1
        if len(self.optimizer.param_groups) != self._group_count:
            self.collect_weights()

    def end_epoch(self, score: float | None) -> None:
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(float("nan") if score is None else score)
        elif self.scheduler is not None and self._has_epoch_schedule:
            self.scheduler.step()
        self._require_data_unchanged(self.snapshot)
        for method, component in (("optimizer", self.optimizer), ("scheduler", self.scheduler)):
            if component is not None and (name := self.snapshot.find_replaced_attribute(component)):
                raise TrainerContractError(
                    f"A trial replaced {name}, but the object that `{method}` returned is still stepped. Modify that "
                    "object in place, or set its learning rate to 0 and step a second optimizer in `after_step`."
                )
        self.collect_weights()

    @property
    def learning_rate(self) -> float | None:
        rate = self.optimizer.param_groups[0].get("lr")
        return float(rate) if isinstance(rate, Real | Tensor) else None

    def _require_data_unchanged(self, snapshot: StateSnapshot) -> None:
        self.copy.require_shared_data_unchanged()
        for holder, key, value in snapshot.iterate_assignments():
            if holder.in_dataset and (type(value) in ATOMIC_TYPES or callable(value)):
                raise TrainerContractError(
                    f"A trial set {format_member_path(holder, key)}, which has no effect because trials share batches. "
                    "Set up the dataset in `loader(dataset, params, training)`, or change the batch in `loss`."
                )

    def _create_autocast_context(self) -> Any:
        if self.precision != "bf16":
            return nullcontext()
        return torch.autocast(self.context.device.type, torch.bfloat16, cache_enabled=False)

    @contextmanager
    def capture_errors(self) -> Iterator[None]:
        """Record an exception or `sys.exit` as the failure of this trial only."""
        with self.track_execution():
            try:
                yield
            except (Exception, SystemExit) as error:
                self.record_failure(error)

    @contextmanager
    def track_execution(self) -> Iterator[None]:
        """Mark this trial as running during the block, so that the watchdog can attribute a stall to it."""
        call_tracker.running.add(self.trial.id)
        start = time.perf_counter()
        try:
            yield
        finally:
            self.execution_seconds += time.perf_counter() - start
            call_tracker.running.discard(self.trial.id)
            call_tracker.calls += 1

    def record_failure(self, error: BaseException) -> None:
        if self.context.debug:
            raise error
        if self.context.device.type == "cuda":
            # `synchronize` raises after a device-side fault. The worker is then replaced, as after a crash.
            torch.cuda.synchronize(self.context.device)
        if not self.failure:
            is_user_error = isinstance(error, InputError | TrainerContractError)
            cause = sanitize_text(str(error) if is_user_error else format_user_error(error)).strip()
            frames = "" if is_user_error else sanitize_text("".join(traceback.format_exception(error)))
            self.failure = (OutOfMemory if is_out_of_memory(error) else Failed)(cause, frames)


def get_safe_divisor(count: Any) -> Any:
    """Return `count`, or 1 if it is 0, so that a batch without loss terms has a loss of zero."""
    return count + (count == 0)
