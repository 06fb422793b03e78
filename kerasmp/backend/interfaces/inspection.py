"""Declares what the sandbox needs of a framework to look inside a model while it runs.

Every backend runs the model op by op, as plain Python, and gives the ops TensorFlow's names.
"""

import abc
import contextlib
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from kerasmp._internal import formats

# A watcher takes an op's name, its inputs, its outputs and its number of multiplications. The
# inputs are tensors and numbers. Only a matrix product, a convolution, attention or a recurrent
# kernel has multiplications, and any other op has 0.
OpWatcher = Callable[[str, Sequence[Any], Sequence[Any], int], None]
Context = contextlib.AbstractContextManager[None]


class Inspector(abc.ABC):
    """Watches and runs models.

    `kerasmp.backend.inspector` is the instance for the framework.

    Attributes:
        compiles_same_draws: Whether a compiled program draws the same random numbers as its ops do
            when they run one by one.
        compiles_each_op: Whether the framework compiles each op that runs by itself. To compile a
            whole run then takes less time than to run it op by op.
    """

    compiles_same_draws = False
    compiles_each_op = False

    # These methods read tensors.

    @abc.abstractmethod
    def is_dense(self, value: Any) -> bool:
        """Says whether the value is a plain tensor, and not a variable, sparse or ragged."""

    @abc.abstractmethod
    def has_values(self, tensor: Any) -> bool:
        """Says whether a tensor has values. The placeholders of a trace or a `vmap` have none."""

    @abc.abstractmethod
    def as_tensor(self, value: Any) -> Any:
        """Converts an array, or a sparse matrix of any kind, to an input as `fit` would."""

    @abc.abstractmethod
    def as_numpy(self, tensor: Any) -> np.ndarray:
        """Returns a tensor's values without running a watched op.

        It makes no copy if it can avoid one.
        """

    @abc.abstractmethod
    def is_on_cpu(self, tensor: Any) -> bool: ...

    @abc.abstractmethod
    def reduced(self, tensor: Any, function: Callable[[Any], Any]) -> np.ndarray:
        """Returns `function(tensor)`, computed on the tensor's device without being watched."""

    @abc.abstractmethod
    def tensor_id(self, tensor: Any) -> int:
        """Returns a number that identifies the tensor.

        Unlike with `id`, no later tensor gets it.
        """

    @abc.abstractmethod
    def identity(self, tensor: Any) -> Any:
        """Returns a new tensor with the same values, which an op of its own has made."""

    @abc.abstractmethod
    def with_gradient_hook(self, tensor: Any, hook: Callable[[Any], None]) -> Any:
        """Returns a tensor with the same values, whose gradient is passed to `hook`."""

    # These methods run a model.

    @abc.abstractmethod
    def watching_ops(self, watch: OpWatcher) -> Context:
        """Calls `watch` after each op in the block, leaving out outputs that are only workspace."""

    def op_by_op(self) -> Context:
        """Has this thread run the user's compiled functions as plain Python, for one block."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def keeping(self, variables: Sequence[Any]) -> Context:
        """Restores these variables after the block."""

    @abc.abstractmethod
    def drawing(self, seed: int) -> Context:
        """Gives this thread a random generator of its own, from `seed`, for one block.

        Its 16-bit random numbers are drawn in float32 and then rounded.
        """

    def seeded(self, seed: int) -> Context:
        """Seeds the draws of one block as far as that is possible without slowing a step down."""
        return self.drawing(seed)

    @abc.abstractmethod
    def exact_float32(self) -> Context:
        """Turns off TF32, which has no more digits than float16. That may affect all threads."""

    @abc.abstractmethod
    def trace(self, function: Callable[[Any], None], inputs: Any) -> None:
        """Calls a function on a structure of `KerasTensor`s, computing as little as it can."""

    @abc.abstractmethod
    def compiled(
        self, function: Callable[[Any], Any], variables: Sequence[Any], *, is_brief: bool = False
    ) -> Callable[[Any], Any]:
        """Compiles a function of data as `fit` would.

        The function may write the variables.

        A function that `is_brief` runs too seldom to be worth optimizing.
        """

    @abc.abstractmethod
    def peak_bytes(
        self, function: Callable[[Any], Any], data: Any, variables: Sequence[Any]
    ) -> int:
        """Returns the most memory that `function(data)` would hold at one time, without running it.

        The variables and the data do not count. `data` is a structure of `KerasTensor`s. The
        function must return a list of tensors that all have to exist together, and its further
        results.
        """

    def train_step(self, model: keras.Model, data: Any) -> Any:
        """Calls `model.train_step`, leaves the new state in the variables, and returns the logs."""
        return model.train_step(data)

    def native_gradients(self, optimizer: Any) -> Callable[[], list[tuple[Any, Any]]] | None:
        """Returns a function that gives a native optimizer's pairs of a gradient and a tensor.

        A native optimizer is one of the framework's own, which update in `step()`. For any other
        object, this returns None.
        """
        return None


def zeros(inputs: Any) -> Any:
    """Returns zeros for a structure of `KerasTensor`s. An unknown axis gets the length 2."""
    return keras.tree.map_structure(
        lambda tensor: keras.ops.zeros([size or 2 for size in tensor.shape], tensor.dtype), inputs
    )


def elements(shape: Any) -> int:
    """Returns the size of a tensor with that shape. An axis of unknown length counts as 1."""
    return math.prod(length or 1 for length in shape or ())


def in_float32(original: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a transform for a sampler, which draws in float32 and rounds to a 16-bit `dtype`."""
    signature = inspect.signature(original)

    def sample(proceed: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        dtype = keras.backend.standardize_dtype(given.get("dtype") or "float32")
        if not formats.is_16_bit(dtype):
            return proceed(module, *args, **kwargs)
        return keras.ops.cast(proceed(module, **given | {"dtype": "float32"}), dtype)

    return sample


def summing_in_float32(proceed: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Transforms an op that sums its first operand, so that only the total is rounded."""
    operand = args[0] if args else kwargs.get("out_backprop")
    dtype = getattr(operand, "dtype", None)
    if not formats.is_16_bit(dtype):
        return proceed(owner, *args, **kwargs)
    kwargs.pop("out_backprop", None)
    total = proceed(owner, keras.ops.cast(operand, "float32"), *args[1:], **kwargs)
    return keras.ops.cast(total, dtype)


def op_name(name: str, known: dict[str, str]) -> str:
    """Returns TensorFlow's name for another framework's op, or else its own name in that style."""
    return known.get(name) or name.replace("_", " ").title().replace(" ", "")


def by_own_name(groups: dict[str, str]) -> dict[str, str]:
    """Turns `{"MatMul": "mm bmm"}` into a table for `op_name`."""
    return {own: name for name, group in groups.items() for own in group.split()}
