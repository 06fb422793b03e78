"""Unscales and clips the gradients with one multiplier, and applies the inner optimizer's rule."""

import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, final

from keras import ops
from keras.optimizers import SGD, Optimizer

from kerasmp._internal import fingerprint, formats
from kerasmp._keras.optimizers import (
    has_own_clipping,
    has_replaced_methods,
    is_decayed,
    micro_batches,
    parts_of,
    slots_of,
)
from kerasmp.backend import Gate, Gradient, Tensor, Variable, backend
from kerasmp.backend.interfaces.ops import AdamRule, FusedUpdate, SGDRule
from kerasmp.backend.replicas import Replicas
from kerasmp.step import ema, forms, gradients, rounding
from kerasmp.step.gradient_checks import CheckedGradients
from kerasmp.step.master_weights import MasterWeights, TouchedRows
from kerasmp.step.update import own_code, route, rules
from kerasmp.step.update.route import UpdateRoute
from kerasmp.step.update.sliced import SlicedUpdate


@final
class Updater:
    """Applies the inner optimizer's rule to each variable, by the route that it was given."""

    def __init__(
        self, inner: Optimizer, masters: MasterWeights, replicas: Replicas, jit_compile: bool | str
    ) -> None:
        self._inner = inner
        self._masters = masters
        self._replicas = replicas
        self._jit_compile = jit_compile
        self._slots = functools.cache(lambda i: slots_of(inner, masters.targets[i]))
        self._routes: dict[Hashable, list[UpdateRoute]] = {}
        self.routes()

    def routes(self, *, sparse: bool = False) -> list[UpdateRoute]:
        """Returns each variable's route, which is chosen again if the user changes an option."""
        inner = self._inner
        options = [
            getattr(inner, name, None) for name in ("beta_1", "beta_2", "epsilon", "amsgrad")
        ]
        key = (
            fingerprint.of_value(options),
            has_replaced_methods(inner),
            sparse and (backend.fuses_sparse(), rules.moves_only_given_rows(inner)),
        )
        if key not in self._routes:
            # Only the latest few are kept, since a loop may change the options at every step.
            self._routes = dict(list(self._routes.items())[-3:])
            self._routes[key] = route.choose(inner, self._masters, sparse=sparse)
        return self._routes[key]

    def rows_touched(self, grads: CheckedGradients) -> TouchedRows:
        """Returns the rows of the masters that the step reads or writes outside a `SlicedUpdate`.

        A `SlicedUpdate` refreshes its master and rounds it back by itself.
        """
        masters = self._masters
        parts = parts_of(self._inner)
        averaged = [part for part in parts if part.use_ema]
        rows = {**masters.everything()} if averaged else {}
        if not masters.own or UpdateRoute.OWN in self.routes():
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
        """Unscales and clips the gradients, and updates each variable by its route."""
        if has_own_clipping(self._inner):
            factors = [1 / grads.divisor]
            limit = None
        else:
            factors, limit = self._multipliers(grads, norm)
        if len(factors) == 1:
            factors = [factors[0] for _ in grads.indices]
        if UpdateRoute.OWN in self.routes():
            own_code.update(
                self._inner, self._masters, self._replicas, grads, factors, limit, only_if
            )
            return
        self._replicas.each(
            lambda shard: self._run_ours(grads.indices, shard, factors, limit, only_if),
            grads.shards,
        )
        self.constrain(grads.indices, only_if)
        forms.count(micro_batches(self._inner), only_if)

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
        """Returns the factors that unscale and clip the gradients, and the limit from `clipvalue`.

        The list has either one factor for all the gradients, or one factor for each gradient.
        """
        inner = self._inner
        unscale = 1 / grads.divisor
        if inner.clipnorm and inner.clipnorm > 0:
            factors = unscale * gradients.clip_factor(grads.norms, inner.clipnorm)
            return list(ops.unstack(factors)), None
        if inner.global_clipnorm and inner.global_clipnorm > 0:
            return [unscale * gradients.clip_factor(norm, inner.global_clipnorm)], None
        if inner.clipvalue and inner.clipvalue > 0:
            return [unscale], inner.clipvalue
        return [unscale], None

    def _is_local(self, grad: Gradient) -> bool:
        return backend.rows_of(grad) is not None and rules.moves_only_given_rows(self._inner)

    def _run_ours(
        self,
        indices: Sequence[int],
        grads: Sequence[Gradient],
        factors: Sequence[Tensor],
        limit: float | None,
        only_if: Gate,
    ) -> None:
        """Updates one replica's variables without Keras's own code.

        Variables on the fused route are collected for one call of the backend's kernel. A sparse
        gradient that changes only its own rows is applied to those. Any other variable goes through
        the sliced rule.
        """
        inner = self._inner
        masters = self._masters
        rate = ops.cast(ops.convert_to_tensor(inner.learning_rate), "float32")
        step = backend.read(micro_batches(inner)) + 1
        decay = None if inner.weight_decay is None else inner.weight_decay * rate
        rule = functools.cache(lambda: rules.rule_of(inner, rate, step))
        fused = []
        routes = functools.cache(self.routes)
        written = list[Variable]()
        seeds = functools.cache(lambda: rounding.seeds(step, len(masters.variables)))
        with backend.updating() as run_update:
            for index, grad, factor in zip(indices, grads, factors, strict=True):
                target = masters.targets[index]
                is_sparse = backend.rows_of(grad) is not None
                own_decay = decay if decay is not None and is_decayed(inner, target) else None
                # Keras clamps each entry of a sparse gradient before it sums those of a row.
                if is_sparse:
                    grad = gradients.multiply(grad, factor, limit)
                    factor = None
                if routes(sparse=is_sparse)[index] is UpdateRoute.FUSED:
                    slots = () if rules.only_descends(inner) else self._slots(index)
                    fused.append((target, slots, grad, factor, own_decay))
                elif self._is_local(grad):
                    rules.descend_rows(target, grad, rate, seeds()[index], only_if)
                else:
                    update = SlicedUpdate(
                        masters.variables[index],
                        grad,
                        seeds()[index],
                        masters.own.get(index),
                        factor,
                        limit,
                        own_decay,
                        only_if,
                        self._jit_compile,
                        written,
                        run_update,
                    )
                    rule()(update, target)
        if fused:
            weights, slots, grads, factors, decays = zip(*fused, strict=True)
            settings = _kernel_settings(inner, rate, step)
            may_compile = self._jit_compile == "auto" and self._replicas.can_compile
            backend.fused_update(
                FusedUpdate(
                    settings, weights, slots, grads, factors, limit, decays, only_if, may_compile
                )
            )


def _kernel_settings(inner: Optimizer, rate: Tensor, step: Tensor) -> AdamRule | SGDRule:
    if isinstance(inner, SGD):
        return SGDRule(rate, inner.momentum, inner.nesterov)
    size = rules.adam_step_size(inner, rate, ops.cast(step, "float32"))
    return AdamRule(size, inner.beta_1, inner.beta_2, inner.epsilon)
