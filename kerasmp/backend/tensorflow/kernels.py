"""Computes norms, and runs Keras's Adam and SGD as one kernel in place of a dozen ops."""

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from kerasmp.backend import stacking
from kerasmp.backend.interfaces.ops import AdamRule, FusedUpdate, Gate, SGDRule
from kerasmp.backend.tensorflow import private, programs

_BATCH_SIZES = range(12, 25)
_CHEAP_TO_COPY = 1024
# TensorFlow keeps a megabyte or two for each graph that calls a program, even after the graph is
# gone. From this many tensors on, a program saves a millisecond a step, and the model is far larger
# than that loss.
_ENOUGH_TENSORS = 96
# A tensor with so many elements is large enough to pay for a branch, and fits a CPU's cache.
_CACHEABLE = range(2**16, 2**21 + 1)


def norms(tensors: Sequence[tf.Tensor], factor: float) -> tf.Tensor:
    def times_factor(tensor: tf.Tensor) -> tf.Tensor:
        return tensor if factor == 1 else tensor * factor

    def one_by_one(some: list[tf.Tensor]) -> tf.Tensor:
        return 2 * tf.stack([_float32(tf.nn.l2_loss(times_factor(tensor))) for tensor in some])

    def stacked(alike: list[tf.Tensor]) -> tf.Tensor:
        rows = tf.reshape(tf.stack(alike), (len(alike), -1))
        return _float32(tf.reduce_sum(tf.square(times_factor(rows)), 1))

    return tf.sqrt(stacking.measure(tensors, one_by_one, stacked))


class _Job(NamedTuple):
    """Holds one weight's part of an update.

    It has the variables' handles. A trace that was given the variables themselves would become
    invalid when they are freed.
    """

    weight: tf.Tensor
    slots: list[tf.Tensor]
    grad: tf.Tensor
    factor: tf.Tensor
    decay: tf.Tensor | None


def update(work: FusedUpdate) -> None:
    """Updates float32 variables with TensorFlow's own kernels.

    Inside an XLA program, each variable is updated by itself. Outside one, Adam's variables of the
    same shape go through a small compiled program in batches, if there are enough of them.
    """
    weights = list(map(private.local, work.weights))
    jobs = [
        _Job(w.handle, [private.local(s).handle for s in slots], _shaped(g, w), *rest)
        for w, slots, g, *rest in zip(
            weights, work.slots, work.grads, work.factors, work.decays, strict=True
        )
    ]
    shared = _Shared.for_update(work)
    # Without a gate, the step has its branching form. On a CPU, a branch for each job then keeps
    # that job's loops in the cache.
    on_cpu = programs.is_on_cpu(weights[0])
    copies = on_cpu and not programs.CPU_BRANCHES_UPDATE_IN_PLACE
    may_branch = on_cpu and work.only_if is None
    if private.inside_xla():
        for job in jobs:
            is_dense = not isinstance(job.grad, tf.IndexedSlices)
            fits = is_dense and job.grad.shape.num_elements() in _CACHEABLE
            _update_one(job, shared, may_branch and fits and not copies)
        return
    # One program for all jobs would take too long to compile. But deep models repeat a few shapes,
    # so a small program for one batch of jobs serves many times. The batch size is the one that
    # needs the fewest calls in all.
    alike = collections.defaultdict(list)
    for job in jobs:
        alike[programs.signature(job)].append(job)
    for group in alike.values():
        size = min(_BATCH_SIZES, key=lambda size: sum(divmod(len(group), size)))
        # SGD's one kernel for each weight is faster than such a program.
        is_enough = len(group) >= _ENOUGH_TENSORS and shared.kernel is _adam
        pays = is_enough and (not copies or group[0].grad.shape.num_elements() <= _CHEAP_TO_COPY)
        compiles = pays and work.may_compile and _can_compile(weights)
        for start in range(0, len(group), size):
            batch = group[start : start + size]
            if compiles and len(batch) == size:
                programs.compiled(_update_batch, _columns(batch), shared, may_branch)
            else:
                for job in batch:
                    _update_one(job, shared, False)


class _Shared(NamedTuple):
    """Holds what all jobs share. The numbers are tensors, so that one program serves any values."""

    kernel: Callable[..., None]
    settings: dict[str, Any]
    limit: tf.Tensor | None
    only_if: Gate

    @classmethod
    def for_update(cls, work: FusedUpdate) -> "_Shared":
        if isinstance(work.rule, AdamRule):
            kernel, settings = _adam_settings(work.rule, work.only_if)
        else:
            kernel, settings = _sgd_settings(work.rule)
        return cls(kernel, settings, _float32(work.limit) if work.limit else None, work.only_if)


def _can_compile(weights: Sequence[tf.Variable]) -> bool:
    return (
        not tf.executing_eagerly()
        and len({weight.device for weight in weights}) == 1
        and not private.determinism_enabled()
        and programs.xla_works()
    )


def _columns(jobs: Sequence[_Job]) -> list[Sequence[Any]]:
    """Returns the jobs' fields as columns, with one entry for a field that all jobs share.

    Each argument of a program costs time.
    """
    return [c[:1] if all(cell is c[0] for cell in c) else c for c in zip(*jobs, strict=True)]


def _update_batch(columns: list[Sequence[Any]], shared: _Shared, in_branches: bool) -> None:
    for index in range(max(map(len, columns))):
        _update_one(_Job(*(c[index % len(c)] for c in columns)), shared, in_branches)


def _update_one(job: _Job, shared: _Shared, in_branch: bool) -> None:
    """Decays one weight, and then applies its gradient, which may be dense or sparse."""
    if in_branch:
        # On a CPU, XLA makes a loop for each array that is written, and spreads all loops over its
        # threads. So each loop reads from memory again. The loops of one branch run back to back on
        # one thread instead. No factor is ever negative, but XLA cannot know that.
        tf.cond(job.factor < 0, lambda: None, lambda: _update_one(job, shared, False))
        return
    weight, slots, grad, factor, decay = job
    gate = shared.only_if
    if decay is not None:
        _descend(weight, [], _read(weight), 1.0, gate, rate=decay)
    # A sparse gradient is already unscaled and clipped.
    if isinstance(grad, tf.IndexedSlices):
        if shared.kernel is _adam:
            _adam_on_rows(weight, slots, grad, gate, shared.settings)
            return
        grad = tf.convert_to_tensor(grad)
        factor = 1.0
    elif shared.limit is not None:
        grad = tf.clip_by_value(grad * factor, -shared.limit, shared.limit)
        factor = 1.0
    shared.kernel(weight, slots, grad, factor, gate, **shared.settings)


def _adam_settings(rule: AdamRule, only_if: Gate) -> tuple[Callable[..., None], dict[str, Any]]:
    values = {"lr": rule.step_size, "beta1": rule.beta_1, "beta2": rule.beta_2}
    values = {name: _float32(value) for name, value in (values | {"epsilon": rule.epsilon}).items()}
    # With these settings and a gradient of 0, the kernel changes nothing.
    if only_if is not None:
        still = {"lr": 0.0, "beta1": 1.0, "beta2": 1.0, "epsilon": 1.0}
        values = {name: tf.where(only_if, value, still[name]) for name, value in values.items()}
    # The step size has the bias correction in it already.
    return _adam, values | dict.fromkeys(["beta1_power", "beta2_power"], tf.zeros(()))


def _sgd_settings(rule: SGDRule) -> tuple[Callable[..., None], dict[str, Any]]:
    if not rule.momentum:
        return _descend, {"rate": rule.rate}
    return _momentum, {"rate": rule.rate, "kept": _float32(rule.momentum), "ahead": rule.nesterov}


def _adam(weight: Any, slots: Any, grad: Any, factor: Any, gate: Gate, **settings: Any) -> None:
    m, v = slots
    grad = grad * factor if gate is None else _gated(grad, factor, gate)
    tf.raw_ops.ResourceApplyAdam(var=weight, m=m, v=v, grad=grad, **settings)


def _adam_on_rows(weight: Any, slots: Any, grad: Any, gate: Gate, settings: Any) -> None:
    """Applies Adam to a sparse gradient as Keras does.

    All moments decay, and each entry is squared by itself.
    """
    values = grad.values if gate is None else _gated(grad.values, 1.0, gate)
    for slot, beta, entries in zip(slots, ("beta1", "beta2"), (values, values**2), strict=True):
        tf.raw_ops.AssignVariableOp(resource=slot, value=_read(slot) * settings[beta])
        added = entries * (1 - settings[beta])
        tf.raw_ops.ResourceScatterAdd(resource=slot, indices=grad.indices, updates=added)
    m, v = map(_read, slots)
    move = m * settings["lr"] / (tf.sqrt(v) + settings["epsilon"])
    tf.raw_ops.AssignSubVariableOp(resource=weight, value=move)


def _descend(weight: Any, _slots: Any, grad: Any, factor: Any, gate: Gate, rate: Any) -> None:
    if gate is None:
        tf.raw_ops.ResourceApplyGradientDescent(var=weight, alpha=rate * factor, delta=grad)
    else:
        tf.raw_ops.AssignSubVariableOp(resource=weight, value=_gated(grad, rate * factor, gate))


def _momentum(
    weight: Any, slots: Any, grad: Any, factor: Any, gate: Gate, rate: Any, kept: Any, ahead: bool
) -> None:
    """Applies SGD with momentum. `kept` is the momentum, and `ahead` selects Nesterov's form."""
    (velocity,) = slots
    size = rate * factor
    if gate is None:
        tf.raw_ops.ResourceApplyKerasMomentum(
            var=weight,
            accum=velocity,
            lr=size,
            grad=grad,
            momentum=kept,
            use_nesterov=ahead,
        )
        return
    # The kernel above always moves the weight by the velocity, so no setting can gate it.
    change = _gated(grad, size, gate)
    new = _read(velocity) * tf.where(gate, kept, 1.0) - change
    tf.raw_ops.AssignVariableOp(resource=velocity, value=new)
    move = tf.where(gate, new * kept - change if ahead else new, 0.0)
    tf.raw_ops.AssignAddVariableOp(resource=weight, value=move)


def _gated(grad: tf.Tensor, factor: Any, gate: tf.Tensor) -> tf.Tensor:
    """Returns `grad * factor` if the gate holds, and else zeros, even for Inf or NaN."""
    return tf.math.multiply_no_nan(grad, tf.where(gate, factor, 0.0))


def _shaped(grad: tf.Tensor, weight: tf.Variable) -> tf.Tensor:
    is_shaped = isinstance(grad, tf.IndexedSlices) or grad.shape == weight.shape
    return grad if is_shaped else tf.ensure_shape(grad, weight.shape)


def _read(handle: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32)


def _float32(value: Any) -> tf.Tensor:
    return tf.cast(value, tf.float32)
