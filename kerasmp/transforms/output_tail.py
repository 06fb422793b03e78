"""The end of a model, from its output layer on, as a function that takes any rows.

While the model is called, that layer computes nothing and returns a `KerasTensor`. Whatever the
model's code then does with it, such as a soft cap or a softmax, Keras only notes as nodes. Where
that drops rows, such as those of an image's tokens, they are dropped before the layer instead.

In a graph, a `keras.ops.matmul` can take that layer's place.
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
    """A call of the output layer that has not been computed. `args` are those after `hidden`."""

    layer: keras.Operation
    hidden: Tensor
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: keras.KerasTensor


def head_width(layer: keras.Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """How many values this call gives for each row, or 0 if it is no product with one matrix."""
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
    return layer.partial_output_shape[-1] * (is_matrix and layer.bias_axes in (None, result[-1]))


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
    """It is made at the end of the model's `call`, from what that has returned.

    Attributes:
        head: The call that was held back.
        hidden: The rows of its input that the output has.
        outputs: The model's, with one `KerasTensor` in them.
        output: That one.
        mask: Its mask, or None.
        tensors: Those that the nodes take besides, such as a temperature.
        layers: All that it calls.
        variables: All that it reads.
    """

    def __init__(self, head: HeadCall, outputs: Any) -> None:
        self.head = head
        self.outputs = outputs
        (self.output,) = keras.tree.flatten(outputs)
        self.mask = mask_of(self.output)
        self._nodes = take_nodes(self.output)
        self._surroundings = Surroundings(with_policy=False)  # Each layer sets its own.
        self.hidden, self._picking = head.hidden, _picking_for_all(self._nodes)
        for node in self._picking:
            self.hidden = node.operation.call(self.hidden, node.arguments.args[1])
        others = [node.arguments for node in self._nodes if node not in self._picking]
        given = keras.tree.flatten([head.args, [(each.args, each.kwargs) for each in others]])
        self.tensors = list({id(t): t for t in given if inspector.is_dense(t)}.values())
        self.layers = with_descendants([head.layer, *(node.operation for node in self._nodes)])
        self.variables = [weight for layer in self.layers for weight in own_weights(layer)]
        self.variables += [value for value in given if isinstance(value, keras.Variable)]

    def __call__(self, rows: Tensor, tensors: list[Tensor]) -> Tensor:
        """From hidden rows to the model's output for them, with leading axes of length 1."""
        values = dict(zip(map(id, self.tensors), tensors, strict=True))
        args = [values.get(id(value), value) for value in self.head.args]
        with self._surroundings.entered():
            result = self.head.layer(_as_rows_of(rows, self.head.result), *args, **self.head.kwargs)
            return self.after_head(result, tensors)

    def after_head(self, result: Tensor, tensors: list[Tensor]) -> Tensor:
        """It picks no rows: `hidden` has only those that are wanted."""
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
    """Those that pick rows, and that nothing leads around."""

    def is_only_way(position: int) -> bool:
        made = {id(tensor) for node in nodes[position:] for tensor in node.outputs}
        return all(id(t) in made for node in nodes[position + 1 :] for t in node.input_tensors)

    return [node for n, node in enumerate(nodes) if picks_rows(node) and is_only_way(n)]


def _as_rows_of(rows: Tensor, like: keras.KerasTensor) -> Tensor:
    """With as many axes. Those that it gets in front have the length 1."""
    if len(rows.shape) == len(like.shape):
        return rows
    return keras.ops.reshape(rows, (*(1,) * (len(like.shape) - 2), -1, rows.shape[-1]))
