"""Updates the variables through the optimizer's own `apply`, if kerasmp lacks its rule."""

from collections.abc import Sequence
from typing import Any

import keras
from keras.optimizers import Optimizer

from kerasmp._keras.optimizers import (
    accumulator_slots,
    has_own_clipping,
    overrides,
    parts_of,
    without_options,
)
from kerasmp._keras.variables import copy_constraint
from kerasmp.backend import Gate, Gradient, Tensor, backend
from kerasmp.backend.replicas import Replicas
from kerasmp.step import ema, forms, gradients
from kerasmp.step.gradient_checks import CheckedGradients
from kerasmp.step.master_weights import MasterWeights


def update(
    inner: Optimizer,
    masters: MasterWeights,
    replicas: Replicas,
    grads: CheckedGradients,
    factors: Sequence[Tensor],
    limit: float | None,
    only_if: Gate,
) -> None:
    """Calls `apply` on the targets, with each gradient times its factor and clamped to `limit`."""

    def finish(shard: list[Gradient]) -> list[Gradient]:
        triples = zip(shard, factors, grads.ordinary, strict=True)
        ready = [gradients.multiply(g, f, limit) if o else g for g, f, o in triples]
        # An optimizer may check its input, so it gets zeros in a step that will be undone.
        return ready if only_if is None else [_zero_unless(only_if, grad) for grad in ready]

    def apply(ready: list[Gradient]) -> None:
        by_index = dict(zip(grads.indices, ready, strict=True))
        # A `MultiOptimizer` must be given every variable.
        if parts_of(inner) != [inner]:
            by_index = {index: by_index.get(index) for index in range(len(masters.targets))}
        ready = list(by_index.values())
        targets = [masters.targets[i] for i in by_index]
        if overrides(inner, "apply_gradients"):
            inner.apply_gradients(list(zip(ready, targets, strict=True)))
        else:
            inner.apply(ready, targets)

    for index, master in masters.own.items():
        copy_constraint(masters.variables[index], master)
    changed = [] if only_if is None else _state(inner, masters, grads.indices)
    before = replicas.each(lambda: [backend.snapshot(variable) for variable in changed])
    done = () if has_own_clipping(inner) else ("clipnorm", "global_clipnorm", "clipvalue")
    with without_options(inner, "loss_scale_factor", *done), ema.hidden(inner):
        replicas.apply(apply, replicas.each(finish, grads.shards))
    replicas.each(lambda old: forms.take_back(changed, old, only_if), before)


def _state(inner: Optimizer, masters: MasterWeights, indices: Sequence[int]) -> list[Any]:
    """Returns the variables that the optimizer's `apply` may write."""
    # Keras does not list a subclass's plain `tf.Variable`s.
    options = [value for name, value in vars(inner).items() if not name.startswith("_")]
    unlisted = filter(backend.is_variable, keras.tree.flatten(options))
    found = [*(masters.targets[i] for i in indices), *inner.variables, *unlisted]
    idle = set(map(id, [*accumulator_slots(inner), *ema.averages_of(inner)]))
    return list({id(v): v for v in found if id(v) not in idle}.values())


def _zero_unless(condition: Tensor, grad: Gradient) -> Gradient:
    return backend.with_values(grad, backend.where(condition, backend.values_of(grad), 0))
