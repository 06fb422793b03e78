"""Implements `Training` for TensorFlow."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, final

import keras
import tensorflow as tf

from kerasmp._keras.trainer import call_model
from kerasmp.backend.interfaces.ops import T, Tensor, Variable
from kerasmp.backend.interfaces.training import F, Results, RunStep, Tensors, Training
from kerasmp.backend.replicas import Replicas
from kerasmp.backend.tensorflow import differentiation, private, replicas, workers
from kerasmp.backend.tensorflow.feed import TensorFlowFeed, chained
from kerasmp.backend.tensorflow.step_compiler import StepCompiler


@final
class TensorFlowTraining(Training):
    recomputed = staticmethod(differentiation.recomputed)
    with_backward = staticmethod(differentiation.with_backward)
    outcome_of = staticmethod(differentiation.outcome_of)
    vjp = staticmethod(differentiation.vjp)
    on_all_workers = staticmethod(workers.mended)
    traced_apart = staticmethod(private.traced_apart)

    @contextlib.contextmanager
    def float32_sums_and_draws(self) -> Iterator[None]:
        with private.float32_sums(), private.float32_draws():
            yield

    def may_take_gradients(self) -> bool:
        return private.is_recording()

    def scan(self, body: Callable[[Tensors, Any], Results], carry: Tensors, count: Any) -> Results:
        scan = super().scan if tf.executing_eagerly() else differentiation.scan_in_graph
        return scan(body, carry, count)

    def outside_of_trace(self) -> Any:
        return tf.init_scope()

    def log_values(self, vector: Tensor, count: int) -> list[Any]:
        return [private.Element(vector, index) for index in range(count)]

    def prepare(self, variables: Sequence[Variable]) -> None:
        private.initialize_traced(variables)

    def checkpoint_as(
        self, owner: Any, name: str, variable: Variable | None, *, unless_zero: bool = False
    ) -> None:
        private.checkpoint_as(
            owner, name, private.UnlessZero(variable) if unless_zero else variable
        )

    def as_written(self, function: F) -> F:
        # Inside a `tf.function`, AutoGraph would rewrite this package's source, which is slow and
        # needless.
        return tf.autograph.experimental.do_not_convert(function)

    def step_runner(
        self, run: RunStep, jit_compile: bool | str, settings: Callable[[], Any]
    ) -> RunStep:
        return StepCompiler(run, jit_compile, settings)

    def current_trace(self) -> Any:
        return tf.compat.v1.get_default_graph()

    def as_state(self, value: Any) -> Tensor:
        raise ValueError("Keras has no `stateless_apply` on the TensorFlow backend. Use `apply`.")

    def replicas_of(self, optimizer: keras.optimizers.Optimizer) -> Replicas:
        return replicas.for_optimizer(optimizer)

    def with_variables_made(self, model: keras.Model, run: Callable[[], T], data: Any) -> Any:
        if not (tf.executing_eagerly() or tf.distribute.has_strategy()):
            # Tracing creates the variables and runs nothing. Under a strategy, `fit` has already
            # created them.
            return tf.function(functools.partial(run), autograph=False).get_concrete_function()
        if not model.built:
            x = keras.utils.unpack_x_y_sample_weight(data)[0]
            mapping = [(variable, private.local(variable)) for variable in model.variables]
            with contextlib.suppress(NotImplementedError), keras.StatelessScope(mapping):
                call_model(model, x, training=False)
        return run

    def endless(self, batches: Sequence[Any]) -> tf.data.Dataset:
        return chained(map(tf.data.Dataset.from_tensors, batches)).repeat()

    def feed(self, model: keras.Model) -> TensorFlowFeed:
        return TensorFlowFeed(model)


TRAINING = TensorFlowTraining()
