"""What `convert` and `diagnose` need of a framework to look inside a model while it runs."""

import abc
import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

# Takes an op's type, its inputs and its outputs.
OpWatcher = Callable[[str, Sequence[Any], Sequence[Any]], None]


class Inspector(abc.ABC):
    """The operations for that. Only TensorFlow has them."""

    dtype_errors: tuple[type[Exception], ...]  # What an op may raise for its inputs' dtypes.

    @abc.abstractmethod
    def is_dense(self, value: Any) -> bool:
        """Whether it is a plain tensor, and not a variable or a sparse or ragged tensor."""

    @abc.abstractmethod
    def as_tensor(self, value: Any) -> Any:
        """A model's input from an array. Sparse and ragged tensors stay as they are."""

    @abc.abstractmethod
    def as_numpy(self, tensor: Any) -> np.ndarray:
        """A tensor's values, without a copy where that is possible."""

    @abc.abstractmethod
    def tensor_id(self, tensor: Any) -> int:
        """An identity that no later tensor takes over, unlike `id`."""

    @abc.abstractmethod
    def identity(self, tensor: Any) -> Any:
        """The same values, made by an op of their own."""

    @abc.abstractmethod
    def dataset_length(self, dataset: Any) -> int | None:
        """The number of batches of a dataset, if it tells."""

    @abc.abstractmethod
    def is_dataset(self, value: Any) -> bool:
        """Whether it is the framework's own kind of dataset."""

    @abc.abstractmethod
    def watching_ops(self, watch: OpWatcher) -> contextlib.AbstractContextManager[None]:
        """Calls `watch` after each op that this thread runs or traces."""

    @abc.abstractmethod
    def harmless(self, model: keras.Layer) -> contextlib.AbstractContextManager[None]:
        """Inside, calls of the model run as plain Python and change none of its variables."""

    @abc.abstractmethod
    def trace(self, function: Callable[[Any], None], inputs: Any) -> None:
        """Calls a function on placeholders for a structure of `KerasTensor`s, computing nothing."""

    @abc.abstractmethod
    def gradient_tape(self) -> Any:
        """A context manager whose `gradient(loss, tensors)` differentiates what ran inside it."""

    @abc.abstractmethod
    def differentiable(self, variable: Any) -> Any:
        """What stands for a variable in that call."""

    @abc.abstractmethod
    def with_gradient_hook(self, tensor: Any, hook: Callable[[Any], Any]) -> Any:
        """The same values, whose gradient passes through `hook`."""
