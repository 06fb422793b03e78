"""Chooses the route by which each variable is updated.

`Updater` only follows that choice.

A route is only kept where it is at least a tenth faster than the next. The table has a step's
milliseconds on two CPU cores. The large step has 64 tensors of 512x512, and the small one has 200
small tensors. On PyTorch, the sliced rule ran op by op.

    Backend      Step    Optimizer       Fused kernel   Sliced rule   Keras's own code
    TensorFlow   large   SGD, momentum   19             21            35
    TensorFlow   large   Adam            21             22            43
    TensorFlow   small   SGD, momentum   4.8            7.2           6.3
    TensorFlow   small   Adam            17.5
    PyTorch      large   SGD, momentum   25             55            140
    PyTorch      large   Adam            24             96            86
    PyTorch      small   SGD, momentum   8              36            11
    PyTorch      small   Adam            7              46            15

With its kernels called in batches, TensorFlow's small step with Adam takes 14.0.
"""

import enum
import math

import numpy as np
from keras.optimizers import SGD, Adam, AdamW, Optimizer

from kerasmp._internal import validation
from kerasmp._keras.optimizers import public_class
from kerasmp.backend import backend
from kerasmp.step import gradients
from kerasmp.step.master_weights import MasterWeights
from kerasmp.step.update import rules


class UpdateRoute(enum.Enum):
    """Lists the ways to apply the inner optimizer's rule to one variable, the fastest first."""

    FUSED = "the framework's fused kernel"
    SLICED = "kerasmp's rule, in slices"
    OWN = "the optimizer's own code"


def choose(inner: Optimizer, masters: MasterWeights, *, sparse: bool) -> list[UpdateRoute]:
    """Returns the route of each of the optimizer's variables, for a dense or a sparse gradient.

    An optimizer's own code takes a whole step, so either all variables get `OWN` or none does.

    Raises:
        ValueError: If 16-bit variables have no masters, and kerasmp has no rule for the optimizer.

    >>> import keras
    >>> from kerasmp.backend import trainer
    >>> lion = keras.optimizers.Lion()
    >>> masters = MasterWeights(lion, [keras.Variable(1.0)], trainer.replicas_of(lion), wanted=True)
    >>> choose(lion, masters, sparse=False)
    [<UpdateRoute.OWN: "the optimizer's own code">]
    """
    sizes = [math.prod(variable.shape) for variable in masters.variables]
    if not (rules.has_rule(inner) and all(masters.plain)):
        if masters.narrow and not masters.wanted:
            rules.require_rule(inner)
        return [UpdateRoute.OWN] * len(sizes)
    is_stock = public_class(inner) in (Adam, AdamW, SGD)
    has_kernel = is_stock and bool(backend.fused_below) and _kernel_has_the_options(inner)
    # Where there are no fused kernels, XLA fuses Keras's own code. The sliced rule only beats that
    # on large variables.
    is_faster = has_kernel if backend.fused_below else max(sizes, default=0) >= gradients.LARGE
    if is_stock and not (is_faster or masters.narrow):
        return [UpdateRoute.OWN] * len(sizes)

    def fits_kernel(index: int) -> bool:
        # Plain descent moves only the gradient's own rows, which no kernel does faster.
        if sparse:
            return backend.fuses_sparse() and not rules.moves_only_given_rows(inner)
        return sizes[index] < backend.fused_below

    fused = (has_kernel and i not in masters.narrow and fits_kernel(i) for i in range(len(sizes)))
    return [UpdateRoute.FUSED if is_fused else UpdateRoute.SLICED for is_fused in fused]


def _kernel_has_the_options(inner: Optimizer) -> bool:
    if isinstance(inner, SGD):
        return True
    betas = inner.beta_1, inner.beta_2
    is_plain = all(map(validation.is_number, (inner.epsilon, *betas))) and not inner.amsgrad
    # A kernel computes `1 - beta` in float32, and Keras in float64. For a beta very near 1, the two
    # results differ too much.
    return is_plain and all(abs(float(np.float32(b)) - b) <= 2e-5 * (1 - b) for b in betas)
