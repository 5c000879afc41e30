"""The executor for small models: trials with equal operator traces take one batched step.

A trace replaces a trial's Python code only while the batch's signature, the trial's Python state and every value that
the step reads on the host are as recorded. On any other step the trial runs its own code.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from headsweep.core.call_tracker import call_tracker
from headsweep.core.errors import describe_error
from headsweep.core.hashing import derive_seed
from headsweep.core.outcomes import FallbackRequest
from headsweep.executors.fallback_chain import get_unstacked_executor_class
from headsweep.executors.padding import UnstackableError, group_traces_by_size
from headsweep.executors.stack import Stack, StackResult, TraceMismatchError
from headsweep.executors.stack_update import StackUpdate
from headsweep.executors.state_guard import get_global_variables
from headsweep.executors.trace import HOST_READ, Trace, TraceVariation
from headsweep.executors.trial_traces import StepInput, TrialTraces, matches_reference_step, record_step
from headsweep.state.rng import seed_torch_generators
from headsweep.state.tensors import collect_tensors, get_batch_signature
from headsweep.training.context import PreparedInputs, WorkerContext
from headsweep.training.executor import Executor, Trials
from headsweep.training.trial import TrialState

# Above this FLOP count per forward pass, arithmetic takes longer than the Python overhead.
MAX_STEP_FLOPS = {"cpu": 1e7, "cuda": 2e9}
MIN_STACK_SIZE = 2
MAX_STACK_SIZE = {"cpu": 64, "cuda": 256}  # A larger stack does not fit in the CPU cache.
MAX_PADDING = {"cpu": 6e4, "cuda": 2e7}  # Above this number of padding elements, separate stacks are faster.
# A batch size is stacked only if it occurs in at least this many steps, because recording and verifying a trace costs
# several reference steps.
MIN_STEP_COUNT = 12
MAX_SIGNATURE_COUNT = 32
MAX_ATTEMPT_COUNT = 3  # Rounding can change a ReLU's mask, so one failed comparison does not disable a stack.
MAX_STATE_CHANGE_COUNT = 2  # After this many state changes in one epoch, a trial is not stacked until the next epoch.

_traces: WeakKeyDictionary[TrialState, TrialTraces] = WeakKeyDictionary()
"""Each trial's traces. They are global because an executor is replaced whenever a trial is removed from its pack."""


@dataclass
class _ActiveStack:
    trials: list[TrialState]
    traces: list[Trace]
    stack: Stack
    update: StackUpdate
    reads_optimizer: bool
    has_run: bool = False
    """Whether the stack has run in the current epoch."""


@dataclass
class _StackGroup:
    """The stacks for batches of one signature and one replicate."""

    members: list[TrialState] = field(default_factory=list)
    stacks: list[_ActiveStack] = field(default_factory=list)
    recent_steps: deque[StepInput] = field(default_factory=lambda: deque(maxlen=MAX_ATTEMPT_COUNT))
    attempt_count: int = 0


class StackExecutor(Executor):
    name = "trials stacked with torch.vmap"

    def __init__(self, context: WorkerContext) -> None:
        super().__init__(context)
        self._device_type = context.device.type
        self._launcher = get_unstacked_executor_class(context.device)(context)
        """The executor of the trials that are in no stack."""
        self._groups: dict[Hashable, _StackGroup] = {}
        self._change_counts: dict[TrialState, int] = defaultdict(int)
        self._updates: dict[TrialState, StackUpdate] = {}
        """Maps each trial to the StackUpdate whose resident tensors may be newer than the trial's tensors."""
        self._is_small: dict[TrialState, bool] = {}
        self._unchanged_trials: set[TrialState] = set()
        """The trials for which no user code has run since their state was last checked."""

    def step(
        self, trials: Trials, inputs: PreparedInputs | None, position: int, skipped: set[TrialState]
    ) -> list[TrialState]:
        ranks, stacked = self._context.ranks, set[TrialState]()
        unchanged_trials, self._unchanged_trials = self._unchanged_trials, set()
        candidates = [] if inputs is None or skipped else self._find_candidates(trials, unchanged_trials)
        runs: Iterable[tuple[_ActiveStack, StackResult]] = self._run_replicates(candidates, inputs, position)
        # Replaying a stack mutates no trial, so the results can be discarded if the ranks have different stacks.
        if ranks.size > 1:
            runs = list(runs)
            layout = [([x.trial.id for x in run.trials], [x is None for x in result.outputs]) for run, result in runs]
            runs = runs if ranks.are_all_equal(derive_seed(layout)) else []
        for active, result in runs:
            seed = self._derive_step_seed(position, active.trials[0].trial.replicate, "update" if ranks.size > 1 else 0)
            active.update.apply_result(result, seed)
            active.has_run, self.fallback_reason = True, None
            stacked.update(active.trials)
            if not (active.update.runs_user_code or active.reads_optimizer):
                self._unchanged_trials.update(active.trials)
        if remaining := [trial for trial in trials if trial not in stacked]:
            self._write_back_tensors(remaining)
            stacked.update(self._launcher.step(remaining, inputs, position, skipped))
        return [trial for trial in trials if trial in stacked and (ranks.size > 1 or not trial.failure)]

    def check_consistency(self, trials: Trials) -> None:
        self._write_back_tensors(list(self._updates))
        stacks = (active for group in self._groups.values() for active in group.stacks)
        padded_trials = {
            trial for active in stacks if active.has_run and active.stack.is_padded for trial in active.trials
        }
        for trial in padded_trials.intersection(trials):
            # An infinite input makes the padding NaN, even where the trial's own result is finite.
            if not sum((weight.detach().sum() for weight in trial.weights), trial.loss_totals[0]).isfinite():
                self._request_fallback([trial], "its loss or its weights are not finite in a padded stack")

    def _write_back_tensors(self, trials: Trials) -> None:
        """Copy the resident stacked tensors back to `trials`, which is required before any use outside their stack."""
        for trial in trials:
            if update := self._updates.pop(trial, None):
                update.write_back_tensors()

    def end_pass(self) -> None:
        """Compare one trial of each stack with the reference step, and request a fallback if the results differ."""
        for group in self._groups.values():
            for active in group.stacks:
                if active.has_run and not self._verify_sampled_trial(active, group.recent_steps):
                    self._request_fallback(active.trials, "its results differ in a stack")
                active.has_run = active.update.is_verified = False
        self._launcher.end_pass()
        self._change_counts.clear()
        self._unchanged_trials.clear()

    def _find_candidates(self, trials: Trials, unchanged_trials: set[TrialState]) -> list[TrialState]:
        """Return the trials that may be stacked, after discarding the traces of those whose state has changed."""
        candidates = [x for x in trials if not x.failure and (x in unchanged_trials or self._is_stackable_trial(x))]
        if len(candidates) < MIN_STACK_SIZE:
            return []
        variables = get_global_variables(type(self._context.trainer))
        for trial in candidates:
            traces = _traces.get(trial)
            is_valid = traces is not None and traces.global_variables is variables
            if not (traces and is_valid and (trial in unchanged_trials or not traces.guard.has_changed())):
                _traces[trial] = TrialTraces(trial, variables)
                self._change_counts[trial] += traces is not None
                reason = traces and "its attributes change between steps"
                self.fallback_reason = _traces[trial].guard.failure or reason or self.fallback_reason
        return [trial for trial in candidates if not _traces[trial].guard.failure]

    def _is_stackable_trial(self, trial: TrialState) -> bool:
        if trial.needs_closure or trial.has_custom_zero_grad:
            self.fallback_reason = "its optimizer handles the gradients itself"
            return False
        if trial not in self._is_small:
            flops = 2 * trial.largest_batch * sum(weight.numel() for weight in trial.weights)
            step_count = sum(map(len, trial.batch_sizes))
            self._is_small[trial] = flops < MAX_STEP_FLOPS[self._device_type] and step_count >= MIN_STEP_COUNT
        return self._is_small[trial] and self._change_counts[trial] < MAX_STATE_CHANGE_COUNT

    def _run_replicates(
        self, trials: list[TrialState], inputs: PreparedInputs | None, position: int
    ) -> Iterator[tuple[_ActiveStack, StackResult]]:
        by_replicate = defaultdict(list)
        for trial in trials:
            by_replicate[trial.trial.replicate].append(trial)
        for replicate, members in by_replicate.items():
            assert inputs is not None
            seed = self._derive_step_seed(position, replicate, self._context.ranks.rank)
            yield from self._run_stacks(members, StepInput(inputs.get_batch(replicate), inputs.size, seed))

    def _run_stacks(self, trials: list[TrialState], step: StepInput) -> Iterator[tuple[_ActiveStack, StackResult]]:
        """Yield each stack that applies to `step`, with its result."""
        signature = get_batch_signature((step.batch, step.size)), trials[0].trial.replicate
        if signature not in self._groups:
            if len(self._groups) >= MAX_SIGNATURE_COUNT:
                return
            step_count = sum(
                sizes.count(step.size) for sizes in trials[0].batch_sizes
            )  # `step_count` is 0 in a dry run.
            is_rare = 0 < step_count < MIN_STEP_COUNT
            self._groups[signature] = _StackGroup(attempt_count=MAX_ATTEMPT_COUNT if is_rare else 0)
        group = self._groups[signature]
        members = [trial for trial in trials if signature in _traces[trial].seen_signatures]
        if len(members) < len(trials):
            group.members, group.stacks = [], []
            for trial in trials:
                _traces[trial].seen_signatures.add(signature)
        elif members != group.members and group.recent_steps and group.attempt_count < MAX_ATTEMPT_COUNT:
            self._form_stacks(group, members, signature, step)
        group.recent_steps.append(step)
        for active in group.stacks if members == group.members else ():
            if active.update.resident_tensors is None:
                self._write_back_tensors(active.trials)
                self._updates |= dict.fromkeys(active.trials, active.update)
            if result := self._try_run_stack(active, step):
                yield active, result

    def _form_stacks(self, group: _StackGroup, members: list[TrialState], signature: Hashable, step: StepInput) -> None:
        """Record the traces of `members` on `step`, and group them into stacks.

        Each stack is verified on the previous batch, which detects batch values that a trace recorded as constants.
        """
        group.members, group.stacks = members, []
        self._write_back_tensors(members)
        recorded: dict[TrialState, Trace] = {}
        for trial in members:
            traces = _traces[trial]
            if signature not in traces.by_signature:
                traces.by_signature[signature] = record_step(trial, traces.guard, step)
            if failure := traces.by_signature[signature].failure:
                self.fallback_reason = failure
            else:
                recorded[trial] = traces.by_signature[signature]
        is_last_attempt = group.attempt_count == MAX_ATTEMPT_COUNT - 1
        self._add_stacks(
            group, recorded, signature, TraceVariation.SCALARS if is_last_attempt else TraceVariation.SHAPES
        )
        if changed := [trial for trial in members if not self._has_unchanged_state(trial)]:
            # The extra runs of the step had side effects, which cannot be undone.
            self._request_fallback(changed, "it changes its attributes")
            group.members, group.stacks = [], []

    def _add_stacks(
        self, group: _StackGroup, traces: dict[TrialState, Trace], signature: Hashable, variation: TraceVariation
    ) -> None:
        """Stack the trials whose `traces` differ only in `variation`. On failure, retry with a stricter variation."""
        by_key: dict[str, list[TrialState]] = defaultdict(list)
        for trial, trace in traces.items():
            by_key[trace.compute_key(variation)].append(trial)
        for members in by_key.values():
            for indices in group_traces_by_size([traces[trial] for trial in members], MAX_PADDING[self._device_type]):
                stack_count = -(-len(indices) // MAX_STACK_SIZE[self._device_type])
                for start in range(stack_count if len(indices) >= MIN_STACK_SIZE else 0):
                    part = {members[index]: traces[members[index]] for index in indices[start::stack_count]}
                    try:
                        self._add_stack(group, list(part), list(part.values()), signature)
                    except UnstackableError as error:
                        self.fallback_reason = str(error)
                        if variation > TraceVariation.NONE:
                            self._add_stacks(group, part, signature, TraceVariation(variation - 1))

    def _add_stack(
        self, group: _StackGroup, trials: list[TrialState], traces: list[Trace], signature: Hashable
    ) -> None:
        reads_optimizer = any(_traces[trial].guard.reads_optimizer for trial in trials)
        active = _ActiveStack(trials, traces, stack := Stack(traces), StackUpdate(trials, stack), reads_optimizer)
        if self._verify_rows(active, range(len(trials)), group.recent_steps[-1]):
            group.stacks.append(active)
            return
        group.members, group.attempt_count = [], group.attempt_count + 1
        for trial in trials:
            del _traces[trial].by_signature[signature]

    def _try_run_stack(self, active: _ActiveStack, step: StepInput) -> StackResult | None:
        """Return the stack's result for `step`, or None if the trials must run their own code on its batch."""
        seed_torch_generators(step.seed)
        try:
            return active.stack.replay_trace(collect_tensors(step.batch), active.update.resident_tensors)
        except TraceMismatchError:
            self.fallback_reason = HOST_READ
        except Exception as error:
            self.fallback_reason = f"in a stack it raised {describe_error(error).splitlines()[0]}"
        finally:
            call_tracker.calls += 1
        return None

    def _verify_rows(self, active: _ActiveStack, rows: Sequence[int], step: StepInput) -> bool | None:
        """Return whether `rows` match the reference step, or None if the stack does not apply to `step`."""
        if (result := self._try_run_stack(active, step)) is None:
            return None
        if all(matches_reference_step(active.trials[x], active.traces[x], step, result, x) for x in rows):
            return True
        self.fallback_reason = "its results differ in a stack"
        return False

    def _verify_sampled_trial(self, active: _ActiveStack, steps: Sequence[StepInput]) -> bool:
        row = len(active.trials[0].history) % len(active.trials)
        trial, trace = active.trials[row], active.traces[row]
        if any(member.failure for member in active.trials) or not self._has_unchanged_state(trial):
            return True
        is_verified, key = True, trace.compute_key(TraceVariation.NONE)
        for step in reversed(steps):
            if (outcome := self._verify_rows(active, [row], step)) is None:
                continue
            # An exact comparison of traces detects hidden state whose effect is still within the tolerance.
            new_trace = record_step(trial, _traces[trial].guard, step)
            if is_verified := outcome and new_trace.compute_key(TraceVariation.NONE) == key:
                break
        return is_verified and self._has_unchanged_state(trial)

    @staticmethod
    def _has_unchanged_state(trial: TrialState) -> bool:
        traces = _traces[trial]
        return not (traces.guard.has_changed() or traces.global_variables.find_first_assignment())

    def _request_fallback(self, trials: Trials, reason: str) -> None:
        self.fallback_reason = reason
        for trial in trials:
            trial.failure = trial.failure or FallbackRequest(reason)
