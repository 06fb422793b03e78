"""Declares how a step runs on one device, or on several that must come to one decision.

The step is written once, for all the replicas of this process together. A value that each replica
has is then a list of *shards*, with one entry for each. Only TensorFlow has more than one shard.
JAX presents its devices as one, and PyTorch gives each device a process.
"""

import abc
import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
Shards = list[list[Any]]


class Replicas(abc.ABC):
    """Coordinates the replicas of a step.

    The methods are written for a framework that has already combined the replicas' gradients.

    Attributes:
        count: The number of replicas whose gradients `sum` has to add up.
        can_compile: Whether the step can be a traced function of its own.
    """

    count = 1
    can_compile = True

    @property
    @abc.abstractmethod
    def process_index(self) -> int: ...

    @property
    def is_chief(self) -> bool:
        """Says whether this is the process that writes files."""
        return self.process_index == 0

    @property
    @abc.abstractmethod
    def is_one_process(self) -> bool: ...

    def require_step_context(self) -> None:  # noqa: B027
        """Raises if `apply` is called where the other replicas would not take part."""

    def creating(self) -> contextlib.AbstractContextManager[Any]:
        """Returns the context in which to create variables, even while a function is traced."""
        return contextlib.nullcontext()

    def unshare(self, variable: Any) -> None:  # noqa: B027
        """Gives each replica its own value of a variable. Saving it stores their sum."""

    def together(self, function: Callable[[Shards], T], values: Sequence[Any] = ()) -> T:
        """Calls `function` once for all replicas, with each one's `values`."""
        return function([list(values)])

    def each(self, function: Callable[..., T], *shards: Sequence[Any]) -> list[T]:
        """Calls `function` in each replica's context, with its shards. Use it in `together`."""
        return [function(*(shard[0] for shard in shards))]

    def sum(self, shards: Shards) -> Shards:
        """Gives every replica the sums of all replicas' parts. Use it in `together`."""
        return shards

    def total(self, values: Sequence[Any]) -> Any:
        """Returns the sum of one small tensor from each replica."""
        return self.sum([[value] for value in values])[0][0]

    def apply(self, function: Callable[[list[Any]], Any], shards: Shards) -> None:
        """Calls a Keras optimizer's `apply` on summed gradients. Use it in `together`."""
        function(shards[0])

    def mean_over_processes(self, value: Any) -> Any:
        """Returns the mean of a small float tensor, if each process runs its own whole step."""
        return value

    def gather(self, value: Any) -> list[Any]:
        """Returns each process's value in order.

        It waits for all, and must be called between steps.
        """
        return [value]

    def alone(self, variables: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
        """Has this process work alone for one block.

        It uses its own copies of the variables, and does not wait for any other process.
        """
        return contextlib.nullcontext()

    def on_any(self, flags: Any) -> Any:
        """Returns where any replica has a 1 in a float vector of flags.

        Call it in a `train_step`.
        """
        return self.mean_over_processes(flags) > 0
