"""Unscales and clips with one multiplier, and has the inner optimizer's rule applied."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, final

import keras
import numpy as np
from keras import ops
from keras.optimizers import SGD, Adam, AdamW, Optimizer

from kerasmp._internal import formats, keras_private, validation
from kerasmp.backend import backend
from kerasmp.backend.interface import AdamRule, FusedUpdate, Gate, Gradient, SGDRule, Tensor
from kerasmp.backend.replicas import Replicas
from kerasmp.step import adam, ema, forms, gradients
from kerasmp.step.gradient_checks import CheckedGradients
from kerasmp.step.master_weights import MasterWeights, Rows


@final
class InnerUpdate:
    """Adam, AdamW and SGD run on the backend's fused kernels, and the rest on Keras's own code."""

    def __init__(
        self, inner: Optimizer, masters: MasterWeights, replicas: Replicas, *, may_compile: bool
    ) -> None:
        self._inner = inner
        self._masters = masters
        self._replicas = replicas
        self._may_compile = may_compile
        self._is_plain = [
            formats.dtype_name(target.dtype) == "float32" and not overwritten
            for target, overwritten in zip(masters.targets, masters.overwritten, strict=True)
        ]
        self._slots = functools.cache(lambda i: keras_private.slots_of(inner, masters.targets[i]))

    def rows_touched(self, grads: CheckedGradients) -> Rows:
        """What the update may read or change. Most rules move every row for a sparse gradient."""
        inner, masters = self._inner, self._masters
        if not masters.own or any(part.use_ema for part in ema.parts_of(inner)):
            return masters.everything()
        is_local = (
            self._is_fused(grads.indices) and _only_descends(inner) and not inner.weight_decay
        )
        return {
            index: backend.rows_of(grad) if is_local and not self._constraint(index) else None
            for index, grad in zip(grads.indices, grads.shards[0], strict=True)
        }

    def __call__(self, grads: CheckedGradients, norm: Tensor, only_if: Gate) -> None:
        we_clip = not keras_private.has_own_clipping(self._inner)
        factors, limit = self._multipliers(grads, norm) if we_clip else ([1 / grads.divisor], None)
        factors = factors * len(grads.indices) if len(factors) == 1 else factors
        if not self._is_fused(grads.indices):
            self._run_keras(grads, factors, limit, we_clip, only_if)
            return
        self._replicas.each(
            lambda shard: self._run_fused(grads.indices, shard, factors, limit, only_if),
            grads.shards,
        )
        self.constrain(grads.indices, only_if)
        forms.count(keras_private.micro_batches(self._inner), only_if)

    def constrained(self, indices: Iterable[int]) -> list[int]:
        return [index for index in indices if self._constraint(index) is not None]

    def constrain(self, indices: Iterable[int], only_if: Gate) -> None:
        def project(index: int) -> None:
            target = self._masters.targets[index]
            projected = ops.cast(self._constraint(index)(target), formats.dtype_name(target.dtype))
            forms.write(target, projected, only_if)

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

    def _is_fused(self, indices: Sequence[int]) -> bool:
        return has_kernel(self._inner) and all(self._is_plain[index] for index in indices)

    def _run_fused(
        self,
        indices: Sequence[int],
        grads: Sequence[Gradient],
        factors: Sequence[Tensor],
        limit: float | None,
        only_if: Gate,
    ) -> None:
        inner, targets = self._inner, self._masters.targets
        rate = ops.cast(ops.convert_to_tensor(inner.learning_rate), "float32")
        decay = None if inner.weight_decay is None else inner.weight_decay * rate
        dense, has_slots = [], not _only_descends(inner)
        for index, grad, factor in zip(indices, grads, factors, strict=True):
            target = targets[index]
            own_decay = decay if decay is not None and keras_private.decays(inner, target) else None
            if backend.rows_of(grad) is None:
                dense.append(
                    (target, self._slots(index) if has_slots else (), grad, factor, own_decay)
                )
            else:
                grad = gradients.multiply(grad, factor, limit)
                self._run_sparse(index, grad, rate, own_decay, only_if)
        if dense:
            weights, slots, grads, factors, decays = zip(*dense, strict=True)
            rule = _rule(inner, rate)
            backend.fused_update(
                FusedUpdate(
                    rule, weights, slots, grads, factors, limit, decays, only_if, self._may_compile
                )
            )

    def _run_sparse(
        self, index: int, grad: Gradient, rate: Tensor, decay: Tensor | None, only_if: Gate
    ) -> None:
        target, values = self._masters.targets[index], ops.cast(backend.values_of(grad), "float32")
        if decay is not None:
            forms.add(target, -decay * backend.read(target), only_if)
        if _only_descends(self._inner):
            forms.add(target, -rate * values, only_if, backend.rows_of(grad))
            return
        changed = [target, *self._slots(index)]
        before = [] if only_if is None else [backend.snapshot(variable) for variable in changed]
        self._inner.update_step(backend.with_values(grad, values), target, rate)
        forms.take_back(changed, before, only_if)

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
            if ema.parts_of(inner) != [inner]:  # A MultiOptimizer wants every variable.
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
    if not backend.has_fused_update or keras_private.has_replaced_methods(inner):
        return False
    if cls in (Adam, AdamW):
        betas = inner.beta_1, inner.beta_2
        is_number = validation.is_number(inner.epsilon)
        return is_number and not inner.amsgrad and all(map(_survives_float32, betas))
    return cls is SGD


def _rule(inner: Optimizer, rate: Tensor) -> AdamRule | SGDRule:
    if isinstance(inner, SGD):
        return SGDRule(rate, inner.momentum, inner.nesterov)
    step = ops.cast(backend.read(keras_private.micro_batches(inner)) + 1, "float32")
    size = adam.step_size(rate, step, inner.beta_1, inner.beta_2)
    return AdamRule(size, inner.beta_1, inner.beta_2, inner.epsilon)


def _only_descends(inner: Optimizer) -> bool:
    return isinstance(inner, SGD) and not inner.momentum


def _zero_unless(condition: Tensor, grad: Gradient) -> Gradient:
    return backend.with_values(grad, backend.where(condition, backend.values_of(grad), 0))


def _survives_float32(beta: Any) -> bool:
    """A kernel takes `1 - beta` in float32 and Keras in float64; near 1 the two part ways."""
    return validation.is_number(beta) and abs(float(np.float32(beta)) - beta) <= 2e-5 * (1 - beta)
