"""Collective operations of a worker group. With one worker, each operation is a no-op."""

from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1

    @classmethod
    def get_default(cls) -> Self:
        return cls(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else cls()

    def get_shard_slice(self, count: int) -> slice:
        """Return this rank's slice of `count` examples.

        The slice may be empty, but rank 0 always gets an example, because its model is the one that is saved.
        """
        if count < self.size:
            return slice(min(self.rank, count), min(self.rank + 1, count))
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def all_reduce(self, tensor: Tensor) -> None:
        if self.size > 1:
            dist.all_reduce(tensor)

    def are_all_equal(self, value: int) -> bool:
        """Return whether every rank passes the same `value`."""
        bounds = torch.tensor([value, -value])
        if self.size > 1:
            dist.all_reduce(bounds, dist.ReduceOp.MAX)
        return int(bounds.sum()) == 0

    def broadcast(self, tensor: Tensor) -> None:
        if self.size > 1 and not tensor.is_sparse:
            dist.broadcast(contiguous := tensor.detach().contiguous(), 0)
            if not tensor.is_contiguous() and self.rank:
                tensor.detach().copy_(contiguous)

    def broadcast_object[Value](self, value: Value) -> Value:
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, 0)
        return values[0]

    def all_gather[Value](self, value: Value) -> list[Value]:
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values
