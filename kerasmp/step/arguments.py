"""Checks the gradients and variables that `apply` is given, before anything is changed."""

from collections.abc import Sequence
from typing import Any, final

from keras import ops
from keras.optimizers import Optimizer

from kerasmp._internal import formats, validation
from kerasmp._keras.optimizers import drop_missing_gradients
from kerasmp._keras.variables import path_of
from kerasmp.backend import Gradient, Variable, backend
from kerasmp.backend.replicas import Replicas
from kerasmp.step.master_weights import MasterWeights


@final
class GradientMatcher:
    """Matches gradients to their variables.

    An eager loop calls it at every step, so it looks up each variable's properties only once.
    """

    def __init__(self, inner: Optimizer, masters: MasterWeights, replicas: Replicas) -> None:
        self._inner = inner
        self._masters = masters
        self._indices = {id(variable): i for i, variable in enumerate(masters.variables)}
        self._shapes = [tuple(variable.shape) for variable in masters.variables]
        # A sum over replicas or over sparse rows would round or overflow in 16 bits, so those
        # gradients are widened.
        self._wide_dtypes = [
            "float32" if i in masters.narrow else formats.dtype_name(variable.dtype)
            for i, variable in enumerate(masters.variables)
        ]
        self._dtypes = [
            None if i in masters.narrow and replicas.count > 1 else backend.read(variable).dtype
            for i, variable in enumerate(masters.variables)
        ]

    def __call__(
        self, grads: Sequence[Any], variables: Sequence[Variable]
    ) -> tuple[list[int], list[Gradient]]:
        """Returns the variables' indices and their gradients, without the gradients that are None.

        A gradient stays 16-bit if it can.
        """
        grads, variables = drop_missing_gradients(self._inner, grads, variables)
        known = self._indices
        indices = [known[id(v)] if id(v) in known else self._masters.index(v) for v in variables]
        return indices, list(map(self._matched, map(backend.as_gradient, grads), indices))

    def _matched(self, grad: Gradient, index: int) -> Gradient:
        """Checks a gradient's shape, and casts it if its dtype is not the expected one."""
        values = backend.values_of(grad)
        dtype = self._dtypes[index]
        if values is grad and dtype == grad.dtype and grad.shape == self._shapes[index]:
            return grad
        # Only `==` tells whether a TensorFlow shape has an unknown rank.
        shape = None if values.shape == None else tuple(values.shape)  # noqa: E711
        if shape and values is not grad:
            shape = (None, *shape[1:])  # A sparse gradient may have any number of rows.
        fits = shape is None or validation.shapes_agree(shape, self._shapes[index])
        if not fits or "complex" in formats.dtype_name(values.dtype):
            raise ValueError(
                f"The gradient of {path_of(self._masters.variables[index])} must be "
                f"real, of shape {self._shapes[index]}. Received: "
                f"{formats.dtype_name(values.dtype)} of shape {shape}. "
                "Pass gradients and variables in the same order."
            )
        values = ops.cast(values, self._wide_dtypes[index])
        return backend.with_values(grad, values, self._shapes[index])
