"""Runs a model, forward or through its real `train_step`, and undoes what that run wrote.

The rest of the user's Python state is not restored. A list that a layer appends to, for example,
sees the run as one more call.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from kerasmp._internal import formats
from kerasmp._keras import running
from kerasmp._keras.foreign_writes import keeping_foreign_writes
from kerasmp._keras.interception import Stage, has_own, instead, intercepting
from kerasmp._keras.layers import keeping_losses
from kerasmp._keras.python_state import OwnAttributes, own_generators
from kerasmp._keras.trainer import (
    build_metrics,
    call_model,
    compiled_afresh,
    compiled_as,
    compiled_loss,
)
from kerasmp._keras.variables import global_seeds
from kerasmp.backend import Variable, backend, inspector, trainer
from kerasmp.backend.errors import attempting
from kerasmp.fast_layers import serving
from kerasmp.sandbox.batches import Batch
from kerasmp.sandbox.inventory import Inventory
from kerasmp.sandbox.stand_ins import StandIns

# Seeds are moved in steps of this size, which is more than one generator draws in a step.
_SEED_STRIDE = 7919


class NeedsBatchError(ValueError):
    """Reports that the model cannot be called without data."""

    def __init__(self, model: keras.Layer, reason: str) -> None:
        super().__init__(
            f"`convert` must call {model.name!r} once to find its outputs, and {reason}. "
            "Pass a batch of inputs: `convert(model, policy, x=batch)`."
        )


class Sandbox:
    """Runs a model while it protects the model's variables, optimizers, metrics and seeds.

    Args:
        model: The model.
        loss: A loss to use in place of the compiled one.

    Attributes:
        variables: All the variables that the model's code can reach.
        state: The float variables among those, without the metrics'.
        needs_outputs: Whether a model under `chunk_loss` must compute its whole outputs. If not,
            the inputs of its output layer take their place.
        is_exact: Whether a float32 reference run turns TF32 off. That may affect all threads.
        programs: The compiled programs that a `Runner` keeps between runs.
    """

    def __init__(self, model: keras.Layer, loss: Any = None) -> None:
        self.model = model
        self.needs_outputs = True
        self.is_exact = True
        self.programs: dict[Any, Any] = {}
        self.has_own_step = has_own(model, "train_step")
        self.has_loss = loss is not None or getattr(model, "loss", None) is not None
        self.has_cross_entropy = _is_cross_entropy(loss or getattr(model, "loss", None))
        self.variables: list[Variable] = []
        self.state: list[Variable] = []
        self.optimizers: list[Any] = []
        is_model = isinstance(model, keras.Model)
        self._compiled = compiled_afresh(model, loss) if is_model else {}
        self._global_seeds = keras.random.SeedGenerator(0, name="global_seeds")
        self._takes_default_step = False
        self._unbuilt_layers: list[keras.Layer] = []
        self._unbuilt_metrics: list[keras.Metric] = []
        self._collect()

    @contextlib.contextmanager
    def entered(self, seed: int | None = 0, stand_ins: StandIns | None = None) -> Iterator[None]:
        """Lets the model be run inside the block, and restores it afterwards.

        Runs with the same `seed` draw the same random numbers. With a `seed` of None they use the
        user's own generators, which layers need for their initial weights.
        """
        with self._isolated(self.variables, stand_ins or StandIns()) as stack:
            stack.enter_context(running.setting(running.READING, True))
            stack.enter_context(running.setting(running.WATCHING_OUTPUTS, self.needs_outputs))
            if seed is not None:
                stack.enter_context(self._drawing(seed, inspector.drawing))
            stack.enter_context(np.errstate(all="ignore"))
            yield

    @contextlib.contextmanager
    def for_tracing(self) -> Iterator[None]:
        """Lets the model's step be traced inside the block, as in `fit`, but not run."""
        with self._isolated([], StandIns()), running.setting(running.READING, True):
            yield

    @contextlib.contextmanager
    def on_copies(self) -> Iterator[None]:
        """Gives the model copies of its variables, so that it can train at full speed in the block.

        The optimizers that the model had when the sandbox was made update nothing meanwhile.
        """
        ours = [variable for variable in self.variables if isinstance(variable, keras.Variable)]
        others = [
            variable for variable in self.variables if not isinstance(variable, keras.Variable)
        ]
        with self._isolated(others, StandIns()) as stack:
            for variable in ours:
                stack.callback(backend.retype(variable, backend.copy(variable)))
            stack.enter_context(self._drawing(0, inspector.seeded))
            yield

    def forward(self, batch: Batch, training: bool, with_loss: bool = False) -> tuple[Any, Any]:
        """Calls the model, and returns its outputs and its loss. The loss is None unless wanted."""
        if not with_loss:
            return call_model(self.model, batch.x, training), None
        with running.setting(running.SCORING, running.Scoring(self.model)):
            outputs = call_model(self.model, batch.x, training)
            return outputs, compiled_loss(self.model, batch, outputs, training)

    def train(self, batch: Batch) -> Any:
        """Runs `train_step` as the first step of an epoch, and returns its logs."""
        self.model.reset_metrics()
        return inspector.train_step(self.model, batch.data)

    def build(self, batch: Batch) -> None:
        """Builds the model's layers, as `fit` would."""
        is_called = not self.has_own_step or has_own(self.model, "call")
        # A model with its own step may be given data that its `call` does not take.
        lenient = attempting if self.has_own_step else contextlib.nullcontext
        if is_called and self._unbuilt_layers:
            with self.entered(seed=None), lenient():
                self.forward(batch, training=False)
        # On TensorFlow, a model's own step may build layers. To trace the step builds them too, and
        # changes nothing else.
        if self.has_own_step and any(layer is not self.model for layer in self._unbuilt_layers):
            with self.entered(seed=None), inspector.op_by_op(), attempting():
                inspector.trace(lambda _: self.train(batch), ())

    def use_default_step(self) -> None:
        """Has the sandbox run Keras's own `train_step` from now on, in place of the model's."""
        self._takes_default_step = True

    def prepare_step(self, batch: Batch) -> None:
        """Creates the metrics' variables if the step is stateless, since it cannot create any."""
        if trainer.is_stateless:
            self.build_metrics(batch)

    def build_metrics(self, batch: Batch) -> None:
        # If this fails, the step will fail too, with a better message.
        with self.entered(), attempting():
            build_metrics(self.model, batch.data)
        self._collect()

    @contextlib.contextmanager
    def _isolated(
        self, kept: list[Variable], stand_ins: StandIns
    ) -> Iterator[contextlib.ExitStack]:
        """Gives the model new metrics and idle optimizers for one block.

        Afterwards the `kept` variables, the added losses and the attributes of the user's layers
        are as they were before.
        """
        with contextlib.ExitStack() as stack:
            stack.callback(self._take_in_what_was_built)
            own = self._inventory.users_own
            stack.enter_context(keeping_foreign_writes(own, self.variables, _copy_of))
            stack.enter_context(self._keeping_attributes())
            stack.enter_context(compiled_as(self.model, self._compiled))
            if self._takes_default_step:
                step = instead(functools.partial(keras.Model.train_step, self.model))
                stack.enter_context(intercepting(self.model, Stage.STAND_IN, train_step=step))
            stack.enter_context(serving.attention_as_in_steps(self.model))
            stack.enter_context(inspector.keeping(kept))
            stack.enter_context(stand_ins.replacing(self.optimizers))
            for layer in self._inventory.layers:
                stack.enter_context(keeping_losses(layer))
            yield stack

    def _collect(self) -> None:
        with compiled_as(self.model, self._compiled):
            found = Inventory(self.model, self._global_seeds)
            self._inventory = found
        self._unbuilt_layers = [layer for layer in found.layers if not layer.built]
        self._unbuilt_metrics = [metric for metric in found.metrics if not metric.variables]
        self.optimizers = found.optimizers
        self.variables = found.variables
        self.state = [v for v in found.without_metrics() if formats.is_float(v.dtype)]

    @contextlib.contextmanager
    def _drawing(self, seed: int, of_framework: Callable[[int], Any]) -> Iterator[None]:
        if seed:
            for state in self._inventory.seeds:
                state.assign(state.value + seed * _SEED_STRIDE)
        with own_generators(seed), global_seeds(self._global_seeds), of_framework(seed):
            yield

    @contextlib.contextmanager
    def _keeping_attributes(self) -> Iterator[None]:
        """Restores the attributes of the user's layers and losses after the block.

        If the block has built a layer or created a variable, the attributes stay as they are.
        """
        attributes = OwnAttributes(self._inventory.users_own)
        unbuilt = self._unbuilt_layers
        try:
            yield
        finally:
            made = (
                isinstance(x, keras.Layer) or backend.is_variable(x) for x in attributes.added()
            )
            if not (any(made) or any(layer.built for layer in unbuilt)):
                attributes.put_back(_is_placeholder)

    def _take_in_what_was_built(self) -> None:
        """Lists the variables again if a run has created some, so that later runs restore them."""
        new_metrics = [metric for metric in self._unbuilt_metrics if metric.variables]
        for metric in new_metrics:
            metric.reset_state()
        if new_metrics or any(layer.built for layer in self._unbuilt_layers):
            self._collect()


def _is_placeholder(value: Any) -> bool:
    is_tensor = inspector.is_dense(value)
    return isinstance(value, keras.KerasTensor) or (is_tensor and not inspector.has_values(value))


def _copy_of(value: Any) -> Any:
    return None if _is_placeholder(value) else keras.ops.copy(keras.ops.stop_gradient(value))


def _is_cross_entropy(loss: Any) -> bool:
    """Says whether every loss that `compile` was given is a cross-entropy, judging by its name."""
    names = (
        each if isinstance(each, str) else getattr(each, "__name__", type(each).__name__)
        for each in keras.tree.flatten(loss)
    )
    return all("crossentropy" in name.lower().replace("_", "") for name in names)


def built_sandbox(model: keras.Layer, batch: Batch | None, loss: Any = None) -> Sandbox:
    """Returns a sandbox for the model, after building its layers on the batch if they need it."""
    sandbox = Sandbox(model, loss)
    if batch is not None:
        sandbox.build(batch)
    elif not (model.built or sandbox.has_own_step):
        raise NeedsBatchError(model, "it is not built")
    return sandbox


def seeds_of(model: keras.Layer) -> list[keras.Variable]:
    """Returns the seed states of the model's random layers."""
    return [variable for variable in model.variables if variable.name == "seed_generator_state"]
