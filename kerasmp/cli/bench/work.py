"""The gradients that all contenders are given, and what a framework must supply to run them."""

import abc
import contextlib
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, final

import keras
import numpy as np

from kerasmp.analysis.summary import summary
from kerasmp.cli.bench.fit_models import Size
from kerasmp.cli.bench.timing import Contender
from kerasmp.wrap import wrap

SCALE = 2.0**15
Make = Callable[..., keras.optimizers.Optimizer]


@final
class Work:
    """The work of one step: weights that start at 0, and gradients large enough to be clipped."""

    def __init__(
        self,
        framework: "Framework",
        shapes: Sequence[tuple[int, ...]],
        rows: int | None = None,
        dtype: str = "float32",
    ) -> None:
        rng = np.random.default_rng(0)
        self.shapes = shapes
        self.rows = None if rows is None else rng.choice(shapes[0][0], rows, replace=False)
        sizes = shapes if rows is None else [(rows, *shapes[0][1:])]
        self.grads = [rng.standard_normal(size, "float32") for size in sizes]
        self._framework = framework
        self._dtype = dtype

    def times(self, factor: float) -> list[np.ndarray]:
        return [(grad * np.float32(factor)).astype(self._dtype) for grad in self.grads]

    def ours(self, make: Make, *, xla: bool = False) -> Contender:
        return self.with_optimizer(
            wrap(make(global_clipnorm=1.0), loss_scale="dynamic"), SCALE, xla
        )

    def stock(self, make: Make, *, xla: bool = False) -> Contender:
        optimizer = keras.optimizers.LossScaleOptimizer(make(global_clipnorm=1.0))
        return self.with_optimizer(optimizer, SCALE, xla)

    def bare(self, make: Make, *, xla: bool = False) -> Contender:
        """Returns an optimizer that neither scales nor clips, with gradients clipped already."""
        norm = np.sqrt(sum(np.square(grad, dtype="float64").sum() for grad in self.grads))
        return self.with_optimizer(make(), float(1 / norm), xla)

    def with_optimizer(
        self, optimizer: keras.optimizers.Optimizer, factor: float, xla: bool = False
    ) -> Contender:
        """Returns a contender whose gradients are multiplied by `factor`."""
        weights = [keras.Variable("zeros", shape, self._dtype) for shape in self.shapes]
        optimizer.build(weights)
        return self._framework.optimizer_step(
            optimizer, weights, self.times(factor), self.rows, xla
        )


class Framework(abc.ABC):
    """How the benchmark runs a step on one backend, and the peers and targets for that backend."""

    peer: str  # The name of the best optimizer outside Keras.
    # The number of tensors in the suite `many`.
    small_tensors: int
    # The targets for kerasmp's time over a peer's, by suite and peer.
    targets: ClassVar[dict[str, dict[str, float]]]
    # The suite `logger` uses this for its long `fit`.
    steps_per_execution = 50
    has_float16_attention = True
    has_xla_switch = False
    always_compiles = False
    has_sparse_gradients = False
    has_checkpoint = False
    has_plain_models = False
    # The faster policy on a CPU that has neither 16-bit format.
    emulated_policy = "mixed_bfloat16"
    # Whether the products on such a CPU are so slow that they hide the rest of a step.
    emulates_slowly = False
    activations_are = "as `summary` forecasts them"

    @abc.abstractmethod
    def optimizer_step(
        self, optimizer: Any, weights: list[Any], grads: list[np.ndarray], rows: Any, xla: bool
    ) -> Contender:
        """Returns a step of `scale_loss` and one update, on gradients that stay on the device."""

    @abc.abstractmethod
    def peer_step(self, work: Work, stack: contextlib.ExitStack) -> Contender | None:
        """Returns the same step by `peer`, or None if that is not installed.

        Any process that it starts ends when `stack` closes.
        """

    def idle_step(self, work: Work) -> Contender | None:
        """Returns a step that only receives its arguments, or None if that has no cost here.

        The arguments are the gradients, the weights and two slots for each weight.
        """
        return None

    def checkpoint(self, blocks: Sequence[keras.Layer]) -> None:
        """Has the framework's own function recompute the blocks. It needs `has_checkpoint`."""
        raise NotImplementedError

    def plain_model(self, name: str, size: Size) -> Any:
        """Returns one of `fit_models` without Keras, if the framework `has_plain_models`."""
        raise NotImplementedError

    def plain_step(self, model: Any, x: Any, y: Any, dtype: str) -> Callable[[], Any]:
        """Returns a step of AdamW on such a model, in the framework's own mixed precision.

        The step returns the loss, and does not wait for it.
        """
        raise NotImplementedError

    def with_bearable_products(self) -> contextlib.AbstractContextManager[Any]:
        """Returns a context in which a CPU that `emulates_slowly` takes seconds for a step."""
        return contextlib.nullcontext()

    def start_without_products(self) -> Callable[[], float]:
        """Starts a clock that leaves out the products, and returns the function that stops it."""
        raise NotImplementedError

    def activation_bytes(self, model: Any, step: Callable[[], Any], x: Any, y: Any) -> int:
        """Returns the memory of the activations in `step`, which trains on that batch."""
        return summary(model, x, y, batch_size=len(x)).training["activations"]

    def streams(self, size: int) -> list[Contender]:
        """Returns the ways to run an in-place `a += b` twice, on arrays of that size."""
        return []

    def compiled_step_bytes(self, model: keras.Model) -> int | None:
        """Returns the memory of the optimizer's step as one XLA program, with its arguments."""
        return None


def ends(weights: Sequence[Any]) -> np.ndarray:
    """Joins the first and the last weight into one vector, to check that all did the same work."""
    return np.concatenate([np.ravel(keras.ops.convert_to_numpy(weights[i])) for i in (0, -1)])
