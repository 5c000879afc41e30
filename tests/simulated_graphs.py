"""A CPU simulation of `BranchGraph`. `replay_branches` reruns the captured operators on the same tensors."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from headsweep.state.tensors import collect_tensors

aten = torch.ops.aten


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        is_selection = operator is aten.index.Tensor and any(x.dtype == torch.bool for x in collect_tensors(args[1]))
        if operator in (aten._local_scalar_dense.default, aten.nonzero.default) or is_selection:
            raise RuntimeError("called a synchronizing CUDA operation")
        result = operator(*args, **(kwargs or {}))
        if operator.namespace == "aten":
            self.calls.append((operator, args, kwargs or {}, result))
        return result


class HostCopyDetector(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.tolist, torch.Tensor.numpy):
            raise RuntimeError("called a synchronizing CUDA operation")
        return function(*args, **(kwargs or {}))


class SimulatedGraph:
    """A simulated `BranchGraph` that uses PyTorch's CPU generator instead of the CUDA generator."""

    def __init__(self, branch_count, device):
        self._calls, self._final_states = {}, {}

    def run_branches_eagerly(self, branches, seeds):
        for index, branch in branches.items():
            self._record_branch(branch, seeds[index])

    def capture_branches(self, branches):
        self._calls = {index: self._record_branch(branch, 0) for index, branch in branches.items()}

    def _record_branch(self, branch, seed):
        with torch.random.fork_rng(devices=[]), HostCopyDetector(), OperatorRecorder() as recorder:
            torch.default_generator.manual_seed(seed)
            branch()
        return recorder.calls

    @torch.no_grad()
    def replay_branches(self, seeds):
        for index, calls in self._calls.items():
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seeds[index])
                for operator, args, kwargs, result in calls:
                    for old, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                        if isinstance(old, torch.Tensor) and (old.is_sparse or old.data_ptr() != new.data_ptr()):
                            old.copy_(new)
                self._final_states[index] = torch.get_rng_state()

    def advance_rng_state(self, index):
        torch.set_rng_state(self._final_states[index])
