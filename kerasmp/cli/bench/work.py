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
    """Weights that start at 0, and true gradients large enough to be clipped."""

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
        """It neither scales nor clips, so it is handed the gradients that the others arrive at."""
        norm = np.sqrt(sum(np.square(grad, dtype="float64").sum() for grad in self.grads))
        return self.with_optimizer(make(), float(1 / norm), xla)

    def with_optimizer(
        self, optimizer: keras.optimizers.Optimizer, factor: float, xla: bool = False
    ) -> Contender:
        """`factor` is what its gradients are multiplied by."""
        weights = [keras.Variable("zeros", shape, self._dtype) for shape in self.shapes]
        optimizer.build(weights)
        return self._framework.optimizer_step(
            optimizer, weights, self.times(factor), self.rows, xla
        )


class Framework(abc.ABC):
    """How the benchmark runs a step on one backend, and what it holds the times against."""

    peer: str  # The name of the best optimizer outside Keras.
    small_tensors: int  # How many the suite of that kind has.
    # For kerasmp's time over a peer's, by suite and peer.
    targets: ClassVar[dict[str, dict[str, float]]]
    steps_per_execution = 50  # For the long `fit`.
    has_float16_attention = True
    has_xla_switch = False
    always_compiles = False
    has_sparse_gradients = False
    has_checkpoint = False
    has_plain_models = False
    emulated_policy = "mixed_bfloat16"  # The faster one on a CPU that has neither format.
    emulates_slowly = False  # Whether such a CPU's products would hide the rest of a step.
    activations_are = "as `summary` forecasts them"

    @abc.abstractmethod
    def optimizer_step(
        self, optimizer: Any, weights: list[Any], grads: list[np.ndarray], rows: Any, xla: bool
    ) -> Contender:
        """`scale_loss` and one update, on gradients that stay on the device."""

    @abc.abstractmethod
    def peer_step(self, work: Work, stack: contextlib.ExitStack) -> Contender | None:
        """The same step by `peer`, if that is installed. `stack` ends whatever it starts."""

    def idle_step(self, work: Work) -> Contender | None:
        """A call that is passed the gradients, the weights and two slots of each, and does nothing
        with them. None where there is no such call."""
        return None

    def checkpoint(self, blocks: Sequence[keras.Layer]) -> None:
        """Has the framework's own function recompute them, if it `has_checkpoint`."""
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
        """Inside, a CPU that `emulates_slowly` finishes a step in seconds."""
        return contextlib.nullcontext()

    def start_without_products(self) -> Callable[[], float]:
        """Starts a clock that leaves out the products, and returns the function that stops it."""
        raise NotImplementedError

    def activation_bytes(self, model: Any, step: Callable[[], Any], x: Any, y: Any) -> int:
        """Returns the memory of the activations in `step`, which trains on that batch."""
        return summary(model, x, y, batch_size=len(x)).training["activations"]

    def streams(self, size: int) -> list[Contender]:
        """Ways to run an in-place `a += b` twice, on arrays of that size."""
        return []

    def compiled_step_bytes(self, model: keras.Model) -> int | None:
        """The memory of the optimizer's step as one XLA program, with the weights and gradients."""
        return None


def ends(weights: Sequence[Any]) -> np.ndarray:
    """The first and the last weight in one vector, to check that all did the same work."""
    return np.concatenate([np.ravel(keras.ops.convert_to_numpy(weights[i])) for i in (0, -1)])
