"""Captures the end of a model, from its output layer on, as a function of any rows.

While the model is called, its output layer computes nothing and returns a `KerasTensor`. Whatever
the model's code then does with that, such as a soft cap or a softmax, Keras only records as nodes.
If those nodes drop rows, such as those of an image's tokens, the rows are dropped before the output
layer instead.

In a graph, a `keras.ops.matmul` can take the place of the output layer.
"""

from typing import Any, NamedTuple, final

import keras

from kerasmp._keras.calls import (
    Node,
    Surroundings,
    is_matmul,
    mask_of,
    picks_rows,
    take_nodes,
    with_descendants,
)
from kerasmp._keras.layers import own_weights
from kerasmp._keras.stock_layers import einsum_axes, is_reverse_call
from kerasmp._keras.views import precision_of
from kerasmp.backend import Tensor, inspector


class HeadCall(NamedTuple):
    """Holds a call of the output layer that has not been computed. `args` follow `hidden`."""

    layer: keras.Operation
    hidden: Tensor
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: keras.KerasTensor


def head_width(layer: keras.Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """Returns how many values a call gives for each row, or 0 if it is no product with a matrix."""
    if is_matmul(layer):
        return args[1].shape[1]
    if isinstance(layer, keras.layers.Embedding):
        return layer.input_dim if is_reverse_call(args[1:], kwargs) else 0
    if isinstance(layer, keras.layers.Dense):
        return layer.units
    if not isinstance(layer, keras.layers.EinsumDense):
        return 0
    given, kernel, result = einsum_axes(layer.equation)
    is_matrix = given[:-1] == result[:-1] and sorted(kernel) == sorted(given[-1] + result[-1])
    if is_matrix and layer.bias_axes in (None, result[-1]):
        return layer.partial_output_shape[-1]
    return 0


def hold_back(layer: keras.Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> HeadCall:
    width = head_width(layer, args, kwargs)
    kwargs = dict(kwargs)
    hidden = args[0] if args else kwargs.pop("inputs")
    if is_matmul(layer):
        dtype = keras.backend.result_type(*(each.dtype for each in args))
    else:
        dtype = getattr(layer, "reverse_dtype", None) or layer.compute_dtype
        precision = precision_of(layer)
        dtype = "float32" if precision.widens_result else precision.result_dtype or dtype
    result = keras.KerasTensor((*tuple(hidden.shape)[:-1], width), dtype)
    return HeadCall(layer, hidden, args[1:], kwargs, result)


@final
class Tail:
    """Computes a model's output from hidden rows.

    It is created when the model's `call` returns.

    Attributes:
        head: The call of the output layer that was held back.
        hidden: The rows of that layer's input that reach the output.
        outputs: The model's outputs, a structure with one `KerasTensor`.
        output: That `KerasTensor`.
        mask: The output's mask, or None.
        tensors: The other tensors that the nodes take, such as a temperature.
        layers: All the layers that the tail calls.
        variables: All the variables that the tail reads.
    """

    def __init__(self, head: HeadCall, outputs: Any) -> None:
        self.head = head
        self.outputs = outputs
        (self.output,) = keras.tree.flatten(outputs)
        self.mask = mask_of(self.output)
        self._nodes = take_nodes(self.output)
        # No policy is captured, since each layer sets its own.
        self._surroundings = Surroundings(with_policy=False)
        self.hidden = head.hidden
        self._picking = _picking_for_all(self._nodes)
        for node in self._picking:
            self.hidden = node.operation.call(self.hidden, node.arguments.args[1])
        others = [node.arguments for node in self._nodes if node not in self._picking]
        given = keras.tree.flatten([head.args, [(each.args, each.kwargs) for each in others]])
        self.tensors = list({id(t): t for t in given if inspector.is_dense(t)}.values())
        self.layers = with_descendants([head.layer, *(node.operation for node in self._nodes)])
        self.variables = [weight for layer in self.layers for weight in own_weights(layer)]
        self.variables += [value for value in given if isinstance(value, keras.Variable)]

    def __call__(self, rows: Tensor, tensors: list[Tensor]) -> Tensor:
        """Returns the model's output for some hidden rows, with leading axes of length 1."""
        values = dict(zip(map(id, self.tensors), tensors, strict=True))
        args = [values.get(id(value), value) for value in self.head.args]
        with self._surroundings.entered():
            result = self.head.layer(_as_rows_of(rows, self.head.result), *args, **self.head.kwargs)
            return self.after_head(result, tensors)

    def after_head(self, result: Tensor, tensors: list[Tensor]) -> Tensor:
        """Runs the nodes after the output layer, except those that pick rows.

        The rows have been picked from `hidden` already.
        """
        values = dict(zip(map(id, self.tensors), tensors, strict=True))
        values[id(self.head.result)] = result
        for node in self._nodes:
            args, kwargs = node.arguments.convert(lambda value: values.get(id(value), value))
            if node in self._picking:
                results = [_as_rows_of(args[0], node.outputs[0])]
            else:
                results = keras.tree.flatten(node.operation(*args, **kwargs))
            values.update(zip(map(id, node.outputs), results, strict=True))
        return values[id(self.output)]


def _picking_for_all(nodes: list[Node]) -> list[Node]:
    """Returns the nodes that pick rows and that every path to the output passes through."""

    def is_only_way(position: int) -> bool:
        made = {id(tensor) for node in nodes[position:] for tensor in node.outputs}
        return all(id(t) in made for node in nodes[position + 1 :] for t in node.input_tensors)

    return [node for n, node in enumerate(nodes) if picks_rows(node) and is_only_way(n)]


def _as_rows_of(rows: Tensor, like: keras.KerasTensor) -> Tensor:
    """Reshapes rows to the rank of `like`, by adding leading axes of length 1."""
    if len(rows.shape) == len(like.shape):
        return rows
    ones = (1,) * (len(like.shape) - 2)
    return keras.ops.reshape(rows, (*ones, -1, rows.shape[-1]))
