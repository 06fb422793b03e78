"""Norms, and Keras's Adam and SGD as one kernel for each variable in place of a dozen ops."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from kerasmp.backend import stacking
from kerasmp.backend.interface import AdamRule, FusedUpdate, Gate, SGDRule
from kerasmp.backend.tensorflow import private, programs

_SMALLEST_BATCH, _LARGEST_BATCH = 12, 24
_CHEAP_TO_COPY = 1024
_CACHEABLE = range(2**16, 2**21 + 1)  # Enough elements to pay for a branch, few enough for a cache.


def norms(tensors: Sequence[tf.Tensor], factor: float) -> tf.Tensor:
    def times_factor(tensor: tf.Tensor) -> tf.Tensor:
        return tensor if factor == 1 else tensor * factor

    def one_by_one(some: list[tf.Tensor]) -> tf.Tensor:
        return 2 * tf.stack([_float32(tf.nn.l2_loss(times_factor(tensor))) for tensor in some])

    def stacked(alike: list[tf.Tensor]) -> tf.Tensor:
        rows = tf.reshape(tf.stack(alike), (len(alike), -1))
        return _float32(tf.reduce_sum(tf.square(times_factor(rows)), 1))

    return tf.sqrt(stacking.measure(tensors, one_by_one, stacked))


class _Row(NamedTuple):
    """One weight's part of an update."""

    weight: tf.Variable
    slots: list[tf.Variable]
    grad: tf.Tensor
    factor: tf.Tensor
    decay: tf.Tensor | None


def update(plan: FusedUpdate) -> None:
    rows = [
        _Row(private.local(weight), list(map(private.local, slots)), *rest)
        for weight, slots, *rest in zip(
            plan.weights, plan.slots, plan.grads, plan.factors, plan.decays, strict=True
        )
    ]
    shared = _Shared.of(plan)
    # The branching form on a CPU. There, a branch for each row keeps its loops in the cache.
    on_cpu = programs.is_on_cpu(rows[0].weight)
    copies = on_cpu and not programs.CPU_BRANCHES_UPDATE_IN_PLACE
    may_branch = on_cpu and plan.only_if is None
    if private.inside_xla():
        for row in rows:
            fits = row.weight.shape.num_elements() in _CACHEABLE
            _update_row(row, shared, may_branch and fits and not copies)
        return
    compiles = plan.may_compile and _can_compile(rows)
    # One program for all rows would take too long to compile. But deep models repeat a few shapes,
    # so a small program serves many times.
    alike = collections.defaultdict(list)
    for row in rows:
        alike[programs.signature(row)].append(row)
    for group in alike.values():
        size = len(group) // math.ceil(len(group) / _LARGEST_BATCH)
        pays = not copies or group[0].weight.shape.num_elements() <= _CHEAP_TO_COPY
        for start in range(0, len(group), size):
            batch = group[start : start + size]
            if compiles and pays and len(batch) >= max(size, _SMALLEST_BATCH):
                programs.compiled(_update_batch, _columns(batch), shared, may_branch)
            else:
                for row in batch:
                    _update_row(row, shared, False)


class _Shared(NamedTuple):
    """What all rows have in common. Numbers are tensors, so that one program serves any value."""

    kernel: Callable[..., None]
    settings: dict[str, Any]
    limit: tf.Tensor | None
    only_if: Gate

    @classmethod
    def of(cls, plan: FusedUpdate) -> "_Shared":
        kernel, settings = (
            _adam_settings(plan.rule, plan.only_if)
            if isinstance(plan.rule, AdamRule)
            else _sgd_settings(plan.rule)
        )
        return cls(kernel, settings, _float32(plan.limit) if plan.limit else None, plan.only_if)


def _can_compile(rows: Sequence[_Row]) -> bool:
    return (
        not (tf.executing_eagerly() or tf.distribute.has_strategy())
        and len({row.weight.device for row in rows}) == 1
        and not private.determinism_enabled()
        and programs.xla_works()
    )


def _columns(rows: Sequence[_Row]) -> list[Sequence[Any]]:
    """Each argument of a program costs time, so what all rows share is passed once."""
    return [c[:1] if all(cell is c[0] for cell in c) else c for c in zip(*rows, strict=True)]


def _update_batch(columns: list[Sequence[Any]], shared: _Shared, in_branches: bool) -> None:
    for index in range(max(map(len, columns))):
        _update_row(_Row(*(c[index % len(c)] for c in columns)), shared, in_branches)


def _update_row(row: _Row, shared: _Shared, in_branch: bool) -> None:
    if in_branch:
        # On a CPU, XLA makes a loop for each array that is written, and deals all loops out to its
        # threads, so each reads from memory again. Those of one branch run back to back, on one
        # thread. No factor is negative, but XLA cannot know that.
        tf.cond(row.factor < 0, lambda: None, lambda: _update_row(row, shared, False))
        return
    weight, slots, grad, factor, decay = row
    gate = shared.only_if
    if decay is not None:
        _descend(weight, [], weight.value(), 1.0, gate, rate=decay)
    if shared.limit is not None:
        grad, factor = tf.clip_by_value(grad * factor, -shared.limit, shared.limit), 1.0
    shared.kernel(weight, slots, grad, factor, gate, **shared.settings)


def _adam_settings(rule: AdamRule, only_if: Gate) -> tuple[Callable[..., None], dict[str, Any]]:
    values = {"lr": rule.step_size, "beta1": rule.beta_1, "beta2": rule.beta_2}
    values = {name: _float32(value) for name, value in (values | {"epsilon": rule.epsilon}).items()}
    if only_if is not None:  # With these and a gradient of 0, the kernel changes nothing.
        still = {"lr": 0.0, "beta1": 1.0, "beta2": 1.0, "epsilon": 1.0}
        values = {name: tf.where(only_if, value, still[name]) for name, value in values.items()}
    # The step size has the bias correction in it already.
    return _adam, values | dict.fromkeys(["beta1_power", "beta2_power"], tf.zeros(()))


def _sgd_settings(rule: SGDRule) -> tuple[Callable[..., None], dict[str, Any]]:
    if not rule.momentum:
        return _descend, {"rate": rule.rate}
    return _momentum, {"rate": rule.rate, "kept": _float32(rule.momentum), "ahead": rule.nesterov}


def _adam(weight: Any, slots: Any, grad: Any, factor: Any, gate: Gate, **settings: Any) -> None:
    m, v = (slot.handle for slot in slots)
    grad = grad * factor if gate is None else _gated(grad, factor, gate)
    tf.raw_ops.ResourceApplyAdam(var=weight.handle, m=m, v=v, grad=grad, **settings)


def _descend(weight: Any, _slots: Any, grad: Any, factor: Any, gate: Gate, rate: Any) -> None:
    if gate is None:
        tf.raw_ops.ResourceApplyGradientDescent(var=weight.handle, alpha=rate * factor, delta=grad)
    else:
        weight.assign_sub(_gated(grad, rate * factor, gate), read_value=False)


def _momentum(
    weight: Any, slots: Any, grad: Any, factor: Any, gate: Gate, rate: Any, kept: Any, ahead: bool
) -> None:
    (velocity,), size = slots, rate * factor
    if gate is None:
        tf.raw_ops.ResourceApplyKerasMomentum(
            var=weight.handle,
            accum=velocity.handle,
            lr=size,
            grad=grad,
            momentum=kept,
            use_nesterov=ahead,
        )
        return
    # That kernel always moves the weight by the velocity, so no setting holds it still.
    change = _gated(grad, size, gate)
    new = velocity.value() * tf.where(gate, kept, 1.0) - change
    velocity.assign(new, read_value=False)
    weight.assign_add(tf.where(gate, new * kept - change if ahead else new, 0.0), read_value=False)


def _gated(grad: tf.Tensor, factor: Any, gate: tf.Tensor) -> tf.Tensor:
    """`grad * factor`, or zeros even where the gradient is Inf or NaN."""
    return tf.math.multiply_no_nan(grad, tf.where(gate, factor, 0.0))


def _float32(value: Any) -> tf.Tensor:
    return tf.cast(value, tf.float32)
