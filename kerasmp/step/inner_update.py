"""Unscales and clips with one multiplier, and has the inner optimizer's rule applied."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, final

import keras
import numpy as np
from keras import ops
from keras.optimizers import SGD, Adam, AdamW, Optimizer

from kerasmp._internal import formats, keras_private, validation
from kerasmp.backend import backend
from kerasmp.backend.interface import (
    AdamRule,
    FusedUpdate,
    Gate,
    Gradient,
    SGDRule,
    Tensor,
    Variable,
)
from kerasmp.backend.replicas import Replicas
from kerasmp.step import ema, forms, gradients, rounding, sliced_rules
from kerasmp.step.gradient_checks import CheckedGradients
from kerasmp.step.master_weights import MasterWeights, Rows
from kerasmp.step.sliced_update import SlicedUpdate


@final
class InnerUpdate:
    """Chooses, for each variable, the leanest way to apply the rule.

    Adam, AdamW and SGD run on the backend's fused kernels where weights are float32. Where they are
    not, and for kerasmp's optimizers, the rule runs in slices. The rest is Keras's own code.
    """

    def __init__(
        self, inner: Optimizer, masters: MasterWeights, replicas: Replicas, jit_compile: bool | str
    ) -> None:
        self._inner = inner
        self._masters = masters
        self._replicas = replicas
        self._jit_compile = jit_compile
        self._fits_kernel = [
            index not in masters.narrow and math.prod(variable.shape) < backend.fused_below
            for index, variable in enumerate(masters.variables)
        ]
        self._has_large = any(math.prod(v.shape) >= gradients.LARGE for v in masters.variables)
        self._slots = functools.cache(lambda i: keras_private.slots_of(inner, masters.targets[i]))

    def rows_touched(self, grads: CheckedGradients) -> Rows:
        """What the step reads or changes of the masters, other than in a `SlicedUpdate`."""
        masters, parts = self._masters, keras_private.parts_of(self._inner)
        averaged = [part for part in parts if part.use_ema]
        rows = {**masters.everything()} if averaged else {}
        if not masters.own or not self._is_ours(grads.indices):
            return rows | dict.fromkeys(grads.indices)
        is_overwritten = any(part.ema_overwrite_frequency for part in averaged)
        for index, grad in zip(grads.indices, grads.shards[0], strict=True):
            if is_overwritten or self._constraint(index):
                rows[index] = None
            elif self._is_local(grad):
                rows.setdefault(index, backend.rows_of(grad))
            else:
                rows.pop(index, None)
        return rows

    def __call__(self, grads: CheckedGradients, norm: Tensor, only_if: Gate) -> None:
        we_clip = not keras_private.has_own_clipping(self._inner)
        factors, limit = self._multipliers(grads, norm) if we_clip else ([1 / grads.divisor], None)
        factors = factors * len(grads.indices) if len(factors) == 1 else factors
        if not self._is_ours(grads.indices):
            self._run_keras(grads, factors, limit, we_clip, only_if)
            return
        self._replicas.each(
            lambda shard: self._run_ours(grads.indices, shard, factors, limit, only_if),
            grads.shards,
        )
        self.constrain(grads.indices, only_if)
        forms.count(keras_private.micro_batches(self._inner), only_if)

    def constrained(self, indices: Iterable[int]) -> list[int]:
        return [index for index in indices if self._constraint(index) is not None]

    def constrain(self, indices: Iterable[int], only_if: Gate) -> None:
        def project(index: int) -> None:
            target = self._masters.targets[index]
            if formats.is_16_bit(target.dtype):
                projected = self._constraint(index)(formats.to_float32(backend.read(target)))
                seed = ~rounding.seed(ema.updates_of(self._inner), index)
                projected = rounding.whole_to_16_bits(
                    ops.cast(projected, "float32"), target.dtype, seed
                )
            else:
                projected = self._constraint(index)(target)
            forms.write(target, ops.cast(projected, formats.dtype_name(target.dtype)), only_if)

        for index in self.constrained(indices):
            self._replicas.each(functools.partial(project, index))

    def _constraint(self, index: int) -> Any:
        return self._masters.variables[index].constraint

    def _multipliers(
        self, grads: CheckedGradients, norm: Tensor
    ) -> tuple[list[Tensor], float | None]:
        """One factor for all gradients or one for each, and the limit for their elements."""
        inner, unscale = self._inner, 1 / grads.divisor
        if inner.clipnorm and inner.clipnorm > 0:
            factors = unscale * gradients.clip_factor(grads.norms, inner.clipnorm)
            return list(ops.unstack(factors)), None
        if inner.global_clipnorm and inner.global_clipnorm > 0:
            return [unscale * gradients.clip_factor(norm, inner.global_clipnorm)], None
        return [unscale], inner.clipvalue if inner.clipvalue and inner.clipvalue > 0 else None

    def _is_ours(self, indices: Sequence[int]) -> bool:
        """Whether this class applies the rule, and Keras does not."""
        inner, masters = self._inner, self._masters
        if not (sliced_rules.has_rule(inner) and all(masters.plain[index] for index in indices)):
            if masters.narrow and not masters.wanted:
                sliced_rules.require_rule(inner)
            return False
        is_stock = keras_private.public_class(inner) in (Adam, AdamW, SGD)
        # Without kernels, XLA fuses Keras's own code, but not so well on large variables.
        is_better = has_kernel(inner) if backend.fused_below else self._has_large
        return is_better or bool(masters.narrow) or not is_stock

    def _is_local(self, grad: Gradient) -> bool:
        """Whether only a sparse gradient's own rows move. Most rules move every row."""
        is_sparse = backend.rows_of(grad) is not None
        return is_sparse and _only_descends(self._inner) and not self._inner.weight_decay

    def _run_ours(
        self,
        indices: Sequence[int],
        grads: Sequence[Gradient],
        factors: Sequence[Tensor],
        limit: float | None,
        only_if: Gate,
    ) -> None:
        inner, masters = self._inner, self._masters
        rate = ops.cast(ops.convert_to_tensor(inner.learning_rate), "float32")
        step = backend.read(keras_private.micro_batches(inner)) + 1
        decay = None if inner.weight_decay is None else inner.weight_decay * rate
        rule = functools.cache(lambda: sliced_rules.rule_of(inner, rate, step))
        fused, is_fusable = [], has_kernel(inner)
        for index, grad, factor in zip(indices, grads, factors, strict=True):
            target, is_dense = masters.targets[index], backend.rows_of(grad) is None
            own_decay = decay if decay is not None and keras_private.decays(inner, target) else None
            if is_fusable and is_dense and self._fits_kernel[index]:
                slots = () if _only_descends(inner) else self._slots(index)
                fused.append((target, slots, grad, factor, own_decay))
                continue
            seed = rounding.seed(step, index)
            if not is_dense:  # Keras clamps each entry before it sums those of a row.
                grad, factor = gradients.multiply(grad, factor, limit), None
            if self._is_local(grad):
                _descend_rows(target, grad, rate, seed, only_if)
                continue
            if (
                is_fusable
                and not is_dense
                and index not in masters.narrow
                and backend.fuses_sparse()
            ):
                slots = () if _only_descends(inner) else self._slots(index)
                fused.append((target, slots, grad, ops.ones((), "float32"), own_decay))
                continue
            options = masters.own.get(index), factor, limit, own_decay, only_if, self._jit_compile
            rule()(SlicedUpdate(masters.variables[index], grad, seed, *options), target)
        if fused:
            weights, slots, grads, factors, decays = zip(*fused, strict=True)
            settings = _kernel_settings(inner, rate, step)
            may_compile = self._jit_compile == "auto" and self._replicas.can_compile
            backend.fused_update(
                FusedUpdate(
                    settings, weights, slots, grads, factors, limit, decays, only_if, may_compile
                )
            )

    def _run_keras(
        self,
        grads: CheckedGradients,
        factors: Sequence[Tensor],
        limit: float | None,
        we_clip: bool,
        only_if: Gate,
    ) -> None:
        inner, masters = self._inner, self._masters

        def finish(shard: list[Gradient]) -> list[Gradient]:
            triples = zip(shard, factors, grads.ordinary, strict=True)
            ready = [gradients.multiply(g, f, limit) if o else g for g, f, o in triples]
            # A rule may check its input, so it is not shown the Inf of a step that is taken back.
            return ready if only_if is None else [_zero_unless(only_if, grad) for grad in ready]

        def apply(ready: list[Gradient]) -> None:
            by_index = dict(zip(grads.indices, ready, strict=True))
            if keras_private.parts_of(inner) != [inner]:  # A MultiOptimizer wants every variable.
                by_index = {index: by_index.get(index) for index in range(len(masters.targets))}
            ready, targets = list(by_index.values()), [masters.targets[i] for i in by_index]
            if keras_private.overrides(inner, "apply_gradients"):
                inner.apply_gradients(list(zip(ready, targets, strict=True)))
            else:
                inner.apply(ready, targets)

        for index, master in masters.own.items():
            master.constraint = self._constraint(index)
        changed = [] if only_if is None else self._state(grads.indices)
        before = self._replicas.each(lambda: [backend.snapshot(variable) for variable in changed])
        done = dict.fromkeys(("clipnorm", "global_clipnorm", "clipvalue") if we_clip else ())
        with keras_private.patched(inner, loss_scale_factor=None, **done), ema.hidden(inner):
            self._replicas.apply(apply, self._replicas.each(finish, grads.shards))
        self._replicas.each(lambda old: forms.take_back(changed, old, only_if), before)

    def _state(self, indices: Sequence[int]) -> list[Any]:
        """The variables that the inner optimizer's `apply` may write."""
        inner = self._inner
        # Keras does not list a subclass's plain `tf.Variable`s.
        options = [value for name, value in vars(inner).items() if not name.startswith("_")]
        unlisted = filter(backend.is_variable, keras.tree.flatten(options))
        found = [*(self._masters.targets[i] for i in indices), *inner.variables, *unlisted]
        idle = set(map(id, [*keras_private.accumulators(inner), *ema.averages_of(inner)]))
        return list({id(v): v for v in found if id(v) not in idle}.values())


def has_kernel(inner: Optimizer) -> bool:
    """False for a subclass, a replaced method, or an option that no kernel has."""
    cls = keras_private.public_class(inner)
    if not backend.fused_below or keras_private.has_replaced_methods(inner):
        return False
    if cls in (Adam, AdamW):
        betas = inner.beta_1, inner.beta_2
        is_number = validation.is_number(inner.epsilon)
        return is_number and not inner.amsgrad and all(map(_survives_float32, betas))
    return cls is SGD


def _kernel_settings(inner: Optimizer, rate: Tensor, step: Tensor) -> AdamRule | SGDRule:
    if isinstance(inner, SGD):
        return SGDRule(rate, inner.momentum, inner.nesterov)
    size = sliced_rules.adam_step_size(inner, rate, ops.cast(step, "float32"))
    return AdamRule(size, inner.beta_1, inner.beta_2, inner.epsilon)


def _descend_rows(
    target: Variable, grad: Gradient, rate: Tensor, seed: Tensor, only_if: Gate
) -> None:
    rows = backend.rows_of(grad)
    if not formats.is_16_bit(target.dtype):
        forms.add(target, -rate * backend.values_of(grad), only_if, rows)
        return
    # A row that is named twice is written twice, with the same value.
    fine = formats.to_float32(backend.read(target, rows))
    fine = fine - rate * backend.summed_rows(grad, in_each=True)
    row = tuple(target.shape[1:])
    starts = ops.reshape(ops.cast(rows, "int32") * math.prod(row), (-1, *[1] * len(row)))
    noise = rounding.noise(starts + rounding.places(row), seed)
    forms.write(target, rounding.to_16_bits(fine, target.dtype, noise), only_if, rows)


def _only_descends(inner: Optimizer) -> bool:
    return isinstance(inner, SGD) and not inner.momentum


def _zero_unless(condition: Tensor, grad: Gradient) -> Gradient:
    return backend.with_values(grad, backend.where(condition, backend.values_of(grad), 0))


def _survives_float32(beta: Any) -> bool:
    """A kernel takes `1 - beta` in float32 and Keras in float64; near 1 the two part ways."""
    return validation.is_number(beta) and abs(float(np.float32(beta)) - beta) <= 2e-5 * (1 - beta)
