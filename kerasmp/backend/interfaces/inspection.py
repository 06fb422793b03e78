"""What `convert` and `diagnose` need of a framework to look inside a model while it runs.

Every backend runs the model op by op, as plain Python, and names the ops as TensorFlow does.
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

# Takes an op's name, its inputs (tensors and numbers) and its outputs. For a matrix product, a
# convolution, attention or a recurrent kernel it also takes the multiplications, and otherwise 0.
OpWatcher = Callable[[str, Sequence[Any], Sequence[Any], int], None]
Context = contextlib.AbstractContextManager[None]


class Inspector(abc.ABC):
    """The operations for that. Each framework's folder has an `inspector.py` with them."""

    # Whether a compiled program draws the same random numbers as the same ops one by one.
    compiles_same_draws = False
    # Whether to compile a whole run takes less time than to compile its ops one by one.
    compiles_each_op = False

    # Tensors

    @abc.abstractmethod
    def is_dense(self, value: Any) -> bool:
        """Whether it is a plain tensor, and not a variable or a sparse or ragged tensor."""

    @abc.abstractmethod
    def has_values(self, tensor: Any) -> bool:
        """False for the placeholders of a trace, such as a vectorized function's arguments."""

    @abc.abstractmethod
    def as_tensor(self, value: Any) -> Any:
        """A model's input as `fit` would make it, from an array or a sparse matrix of any kind."""

    @abc.abstractmethod
    def as_numpy(self, tensor: Any) -> np.ndarray:
        """A tensor's values, without a copy where that is possible. It runs no watched op."""

    @abc.abstractmethod
    def is_on_cpu(self, tensor: Any) -> bool: ...

    @abc.abstractmethod
    def reduced(self, tensor: Any, function: Callable[[Any], Any]) -> np.ndarray:
        """`function(tensor)`, computed where that lies. Nothing watches or records its ops."""

    @abc.abstractmethod
    def tensor_id(self, tensor: Any) -> int:
        """An identity that no later tensor takes over, unlike `id`."""

    @abc.abstractmethod
    def identity(self, tensor: Any) -> Any:
        """The same values, made by an op of their own."""

    @abc.abstractmethod
    def with_gradient_hook(self, tensor: Any, hook: Callable[[Any], None]) -> Any:
        """The same values. `hook` is shown their gradient in every backward pass."""

    # Running a model

    @abc.abstractmethod
    def watching_ops(self, watch: OpWatcher) -> Context:
        """Calls `watch` after each op, without the outputs that are only a kernel's workspace."""

    def op_by_op(self) -> Context:
        """Inside, this thread runs the functions that the user has compiled as plain Python."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def keeping(self, variables: Sequence[Any]) -> Context:
        """Afterwards these variables are as they were before."""

    @abc.abstractmethod
    def drawing(self, seed: int) -> Context:
        """Inside, this thread draws from a generator of its own, which starts from `seed`. Its
        16-bit random numbers are float32 ones, rounded."""

    def seeded(self, seed: int) -> Context:
        """As much of `drawing` as does not slow a step down."""
        return self.drawing(seed)

    @abc.abstractmethod
    def exact_float32(self) -> Context:
        """Turns off TF32, which has no more digits than float16. That may count for all threads."""

    @abc.abstractmethod
    def trace(self, function: Callable[[Any], None], inputs: Any) -> None:
        """Calls a function on a structure of `KerasTensor`s, computing as little as it can."""

    @abc.abstractmethod
    def compiled(
        self, function: Callable[[Any], Any], variables: Sequence[Any], *, is_brief: bool = False
    ) -> Callable[[Any], Any]:
        """A function of data, compiled as `fit` would compile it. It may write the variables. One
        that `is_brief` runs too seldom to be worth optimizing."""

    @abc.abstractmethod
    def peak_bytes(
        self, function: Callable[[Any], Any], data: Any, variables: Sequence[Any]
    ) -> int:
        """The most memory that `function(data)` would hold at one time, apart from the variables
        and the data, which are `KerasTensor`s. It is not run. It returns a list of tensors that
        must all exist together, and any further results."""

    def train_step(self, model: keras.Model, data: Any) -> Any:
        """Calls `model.train_step`, leaves the new state in the variables, and returns the logs."""
        return model.train_step(data)

    def native_gradients(self, optimizer: Any) -> Callable[[], list[tuple[Any, Any]]] | None:
        """If it is one of the framework's own optimizers, which update in `step()`: a function
        that gives the pairs of a gradient and its tensor."""
        return None


def zeros(inputs: Any) -> Any:
    """Zeros for a structure of `KerasTensor`s."""
    return keras.tree.map_structure(
        lambda tensor: keras.ops.zeros([size or 2 for size in tensor.shape], tensor.dtype), inputs
    )


def elements(shape: Any) -> int:
    """Returns the size of a tensor with that shape. An axis of unknown length counts as 1."""
    return math.prod(length or 1 for length in shape or ())


def in_float32(original: Callable[..., Any]) -> Callable[..., Any]:
    """A transform of a module's sampler, which rounds float32 draws for a 16-bit `dtype`."""
    signature = inspect.signature(original)

    def sample(proceed: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        dtype = keras.backend.standardize_dtype(given.get("dtype") or "float32")
        if not formats.is_16_bit(dtype):
            return proceed(module, *args, **kwargs)
        return keras.ops.cast(proceed(module, **given | {"dtype": "float32"}), dtype)

    return sample


def summing_in_float32(proceed: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A transform of an op that sums its first operand. It rounds only the total to 16 bits."""
    operand = args[0] if args else kwargs.get("out_backprop")
    dtype = getattr(operand, "dtype", None)
    if not formats.is_16_bit(dtype):
        return proceed(owner, *args, **kwargs)
    kwargs.pop("out_backprop", None)
    total = proceed(owner, keras.ops.cast(operand, "float32"), *args[1:], **kwargs)
    return keras.ops.cast(total, dtype)


def op_name(name: str, known: dict[str, str]) -> str:
    """TensorFlow's name for an op of another framework, or else its own in TensorFlow's style."""
    return known.get(name) or name.replace("_", " ").title().replace(" ", "")


def by_own_name(groups: dict[str, str]) -> dict[str, str]:
    """Turns `{"MatMul": "mm bmm"}` into a table for `op_name`."""
    return {own: name for name, group in groups.items() for own in group.split()}
