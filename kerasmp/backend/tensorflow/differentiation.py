"""Implements the hand-written backward passes of `Training` on TensorFlow.

They are recorded directly on the tape. `tf.custom_gradient` would register each one permanently,
and so keep the model alive.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, final

import tensorflow as tf

from kerasmp.backend.interfaces.training import Backward, Pure, Results, Tensors
from kerasmp.backend.tensorflow import private
from kerasmp.backend.tensorflow.devices import DEVICES

_DRAWS = "Random", "Truncated", "ParameterizedTruncated", "Multinomial", "Stateful", "Rng"


@final
class _FirstRun:
    """Notes the tensors that a function closes over, the variables it writes, and its draws."""

    def __init__(self, arguments: Tensors) -> None:
        self.closed_over: Tensors = []
        self.written: dict[int, tuple[Any, tf.DType]] = {}
        self.draws = False
        self.known = set(map(private.tensor_id, arguments))
        self._graph = tf.compat.v1.get_default_graph()

    def on_op(self, op: str, inputs: Sequence[Any], outputs: Sequence[Any], _: Any) -> None:
        self.draws |= op.startswith(_DRAWS) and op != "StatefulPartitionedCall"
        # This op is in the body of a loop or a branch.
        if tf.compat.v1.get_default_graph() is not self._graph:
            return
        if op.startswith("Assign") and op.endswith("VariableOp"):
            self.written[id(inputs[0])] = inputs[0], tf.convert_to_tensor(inputs[1]).dtype
        for value in inputs:
            is_float = isinstance(value, tf.Tensor) and value.dtype.is_floating
            if is_float and private.tensor_id(value) not in self.known:
                self.closed_over.append(value)
                self.known.add(private.tensor_id(value))
        self.known.update(map(private.tensor_id, outputs))


def recomputed(function: Pure, tensors: Tensors, constants: Tensors, layers: Any) -> Results:
    first = _FirstRun(constants)
    with private.unrecorded() as variables:
        # The arguments are copied, since the function may also close over one of them.
        given = list(map(tf.identity, tensors))
        first.known.update(map(private.tensor_id, given))
        with private.watching_ops(first.on_op):
            results, extras = function(given, constants)
    # A stateful draw cannot be repeated, so this function is run plainly and keeps its activations.
    if first.draws:
        return function(tensors, constants)
    count = len(tensors)
    others = [*first.closed_over, *variables]

    def backward(tensors: Tensors, constants: Tensors, grads: Tensors) -> Tensors:
        kept = [
            (h, tf.raw_ops.ReadVariableOp(resource=h, dtype=d)) for h, d in first.written.values()
        ]
        own = tensors[:count]
        found, _ = vjp(lambda _: function(own, constants), [*own, *others], grads)
        for handle, value in kept:
            tf.raw_ops.AssignVariableOp(resource=handle, value=value)
        return found

    sources = [*tensors, *first.closed_over, *(variable.handle for variable in variables)]
    later = _in_turn(results, backward, sources, constants)
    return private.recorded_as(results, sources, later), extras


def outcome_of(function: Callable[[], Results]) -> list[Any]:
    """Returns a function's results in eager mode, and its ops and their constants in a graph."""
    with private.unrecorded():
        if tf.executing_eagerly():
            return [tf.cast(result, tf.float32).numpy() for result in function()[0]]
        graph = private.passing_trace(function, autograph=False).graph
    return [
        (op.type, op.node_def.attr["value"].SerializeToString()) for op in graph.get_operations()
    ]


def with_backward(
    forward: Pure,
    backward: Backward,
    tensors: Tensors,
    constants: Tensors,
    keeps_tensors: bool = True,
) -> Results:
    with private.unrecorded():
        results, extras = forward(tensors, constants)
    later = _in_turn(results, backward, tensors if keeps_tensors else [], constants)
    return private.recorded_as(results, tensors, later), extras


def vjp(function: Callable[[Tensors], Results], tensors: Tensors, grads: Tensors) -> Results:
    with private.recording():
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(tensors)
            results, extras = function(tensors)
        return tape.gradient(results, tensors, grads), extras


def scan_in_graph(body: Callable[[Tensors, Any], Results], carry: Tensors, count: Any) -> Results:
    traced = tf.function(body, autograph=False).get_concrete_function(carry, tf.constant(0))
    stacks = [
        tf.TensorArray(output.dtype, count, element_shape=output.shape)
        for output in traced.structured_outputs[1]
    ]

    def step(index: Any, carry: Tensors, stacks: list[Any]) -> Any:
        new, outputs = traced(carry, index)
        new = [tf.ensure_shape(a, b.shape) for a, b in zip(new, carry, strict=True)]
        return index + 1, new, [s.write(index, o) for s, o in zip(stacks, outputs, strict=True)]

    _, carry, stacks = tf.while_loop(
        lambda index, *_: index < count, step, (0, carry, stacks), parallel_iterations=1
    )
    return carry, [stack.stack() for stack in stacks]


def _in_turn(results: Tensors, backward: Backward, tensors: Tensors, constants: Tensors) -> Any:
    """Returns a gradient function that runs `backward` no earlier than its gradients arrive."""
    # The backward pass also waits for the forward pass, since a loss's own gradient need not.
    first_pass = [] if tf.executing_eagerly() else results

    def when_its_turn_comes(*grads: Any) -> Tensors:
        """Delays the second forward pass until the backward pass needs it.

        A graph would otherwise run it at once, or merge it with the first forward pass.
        """
        dense = [tf.convert_to_tensor(grad) for grad in grads]
        plain = [t for t in (*tensors, *constants) if t.dtype != tf.resource]
        with contextlib.ExitStack() as stack:
            if private.inside_xla():
                later = private.after_barrier([*plain, *dense])
                dense = later[len(plain) :]
                if not DEVICES.accelerators():
                    # On a CPU, XLA removes the barrier before it orders the ops. So the tensors are
                    # made to depend on the gradient.
                    first = tf.reduce_sum(tf.reshape(dense[0], [-1])[:1])
                    always = tf.equal(first, first) | tf.not_equal(first, first)
                    later = [tf.where(always, x, tf.zeros_like(x)) for x in later]
            else:
                stack.enter_context(tf.control_dependencies([*dense, *first_pass]))
                later = list(map(tf.identity, plain))
            new = dict(zip(map(id, plain), later, strict=False))
            own, others = ([new.get(id(t), t) for t in group] for group in (tensors, constants))
            found = backward(own, others, dense)
        return _all_at_once(found) if private.inside_xla() else found

    return when_its_turn_comes


def _all_at_once(grads: Tensors) -> Tensors:
    """Makes XLA compute all gradients now. It would put off the weights' and keep their inputs."""
    dense = [grad for grad in grads if isinstance(grad, tf.Tensor)]
    later = iter(private.after_barrier(dense) if dense else ())
    return [next(later) if isinstance(grad, tf.Tensor) else grad for grad in grads]
