"""Runs a `Sweep`: in the caller's XLA program, in a small one of its own, or op by op."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from kerasmp.backend import xla_sweep
from kerasmp.backend.slicing import Sweep, as_on_a_cpu
from kerasmp.backend.tensorflow import private, programs


def run(sweep: Sweep) -> tf.Tensor:
    variables = list(map(private.local, sweep.variables))
    is_inside = private.inside_xla()
    is_sparse = isinstance(sweep.inputs[0], tf.IndexedSlices)
    # XLA has no deterministic sum of rows on a GPU.
    is_refused = sweep.jit_compile is False or (is_sparse and private.determinism_enabled())
    is_alone = not (is_inside or is_refused) and programs.xla_works()
    has_gpu = bool(tf.config.get_visible_devices("GPU"))
    on_cpu = as_on_a_cpu(programs.is_on_cpu(variables[0]) if variables else not has_gpu)
    setup = xla_sweep.Setup(
        sweep.function, sweep.shape, sweep.unit, on_cpu, is_inside or is_alone, is_alone, tf.bitcast
    )
    inputs = [_input(x, sweep.shape, is_alone, on_cpu) for x in sweep.inputs]
    # The trace gets the variables' handles. With the variables themselves, it would become invalid
    # when they are freed.
    state = [(v.handle, v.dtype.name, tuple(v.shape)) for v in variables]
    arguments = _Fixed(setup), inputs, state, sweep.settings, tf.convert_to_tensor(sweep.total)
    return programs.compiled(_run, *arguments) if is_alone else _run(*arguments)


def _run(fixed: "_Fixed", inputs: Any, state: Sequence[Any], settings: Any, total: Any) -> Any:
    old = [
        tf.ensure_shape(tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype), shape)
        for handle, dtype, shape in state
    ]
    new, total = xla_sweep.run(fixed.setup, inputs, old, settings, total)
    for (handle, *_), value in zip(state, new, strict=True):
        tf.raw_ops.AssignVariableOp(resource=handle, value=value)
    return total


def _input(given: Any, shape: tuple[int, ...], is_alone: bool, on_cpu: bool) -> Any:
    if not isinstance(given, tf.IndexedSlices):
        given = given if given.shape.is_fully_defined() else tf.ensure_shape(given, shape)
        # Outside the program a bitcast is free, while inside it would be a copy.
        as_bits = is_alone and on_cpu and given.dtype == tf.bfloat16
        return tf.bitcast(given, tf.int16) if as_bits else given
    indices = tf.cast(tf.ensure_shape(given.indices, [None]), tf.int32)
    values = tf.ensure_shape(given.values, [None, *shape[1:]])
    # XLA compiles again for each length, so the length is rounded up to a power of two.
    if is_alone:
        lengths = tf.constant([2**power for power in range(6, 31)])
        spare = tf.reduce_min(lengths[lengths >= tf.size(indices)]) - tf.size(indices)
        indices = tf.pad(indices, [[0, spare]], constant_values=-1)
        values = programs.with_more_rows(values, spare)
    return xla_sweep.SparseRows(indices, values)


@dataclasses.dataclass(frozen=True)
class _Fixed:
    """Keeps `tf.function` from looking inside a setup."""

    setup: xla_sweep.Setup
