"""Runs LSTM and GRU layers with a loop that only does the work which depends on the state.

One product serves the inputs of all time steps, and the weights are cast only once. The backward
pass is written by hand. It collects each step's gradients, and then takes one product for the
gradient of the recurrent kernel. The framework would add that gradient up step by step, in 16 bits.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import activations, ops
from keras.layers import GRU, GRUCell, LSTMCell

from kerasmp._internal import formats
from kerasmp.backend import Tensor, backend, layer_kernels, trainer
from kerasmp.backend.interfaces.training import Results, Tensors
from kerasmp.fast_layers import fusion
from kerasmp.fast_layers.conditions import is_in_16_bit_step, is_plain, trains_on_a_cpu

# The frameworks' fused kernels only have these activations.
_CELL_ACTIVATIONS = activations.tanh, activations.sigmoid


class _Cell(NamedTuple):
    is_gru: bool
    activation: Callable[[Tensor], Tensor]
    recurrent_activation: Callable[[Tensor], Tensor]


def inner_loop(
    proceed: Callable[..., Any],
    layer: keras.Layer,
    /,
    sequences: Any,
    initial_state: Any,
    mask: Any,
    training: Any = False,
) -> Any:
    """Returns what Keras's method does: the last output, all outputs, and the states."""
    if not _serves(layer, sequences, mask):
        return proceed(layer, sequences, initial_state, mask, training=training)
    cell = layer.cell
    dtype = layer.compute_dtype
    if training and cell.dropout:
        sequences = sequences * cell.get_dropout_mask(sequences[:, 0, :])[:, None, :]
    x = _in_order_of_time(layer, ops.cast(sequences, dtype))
    if mask is not None:
        mask = _in_order_of_time(layer, ops.cast(mask, "bool")[:, :, None])
    states = keras.tree.flatten(initial_state)
    # A stateful layer overwrites its states, and the backward pass needs the old ones.
    if layer.stateful:
        states = list(map(ops.copy, states))
    weights = [cell.kernel, cell.recurrent_kernel]
    if cell.use_bias:
        weights.append(cell.bias)
    weights = [ops.convert_to_tensor(ops.cast(weight, dtype)) for weight in weights]
    kind = _Cell(isinstance(layer, GRU), cell.activation, cell.recurrent_activation)

    found = None
    if mask is None and kind == _Cell(False, *_CELL_ACTIVATIONS):
        found = layer_kernels.lstm(x, states, weights)
    (outputs,), states = found or _run(kind, x, states, weights, mask)
    if mask is None:
        last = states[0]
    else:
        outputs = _masked(layer, outputs, mask)
        last = outputs[-1]
    return last, ops.swapaxes(outputs, 0, 1) if layer.return_sequences else last[:, None], states


def _serves(layer: keras.Layer, sequences: Any, mask: Any) -> bool:
    """Says whether this loop can compute the call exactly, and whether cuDNN would not take it."""
    if not (
        layer_kernels.allows_own_backward() and is_in_16_bit_step(layer) and is_plain(sequences)
    ):
        return False
    cell = layer.cell
    functions = cell.activation, cell.recurrent_activation
    is_usual = (
        type(cell) in (LSTMCell, GRUCell)
        and cell.compute_dtype == layer.compute_dtype
        and all(getattr(each, "__module__", "").startswith("keras.src.act") for each in functions)
        and getattr(cell, "reset_after", True)
        # Otherwise each gate has a dropout mask of its own, and so needs a product of its own.
        and cell.implementation == 2
        and cell.dropout < 1
        and not cell.recurrent_dropout
    )
    has_plain_mask = mask is None or (ops.is_tensor(mask) and len(mask.shape) == 2)
    if not (is_usual and has_plain_mask) or layer.unroll or layer.use_cudnn is True:
        return False
    may_take_cudnn = layer.use_cudnn and cell.use_bias and functions == _CELL_ACTIVATIONS
    return not may_take_cudnn or trains_on_a_cpu()


def _in_order_of_time(layer: keras.Layer, x: Tensor) -> Tensor:
    """Returns the steps along the first axis, in the order in which the layer takes them."""
    x = ops.swapaxes(x, 0, 1)
    return ops.flip(x, 0) if layer.go_backwards else x


def _masked(layer: keras.Layer, outputs: Tensor, mask: Tensor) -> Tensor:
    """Gives masked steps the outputs that Keras does.

    The loop has given each the state before it.
    """
    if layer.zero_output_for_mask:
        return ops.where(mask, outputs, ops.zeros_like(outputs))
    if layer_kernels.masked_rnn_starts_with_state:
        return outputs
    has_begun = ops.cumsum(ops.cast(mask, "int32"), 0) > 0
    return ops.where(has_begun, outputs, ops.zeros_like(outputs))


def _run(cell: _Cell, x: Tensor, states: Tensors, weights: Tensors, mask: Any) -> Results:
    """Returns a list with the outputs of all steps, and the last states."""
    kernel, recurrent_kernel, *bias = weights
    inputs = _times(x, kernel)
    recurrent_bias = []
    if bias and cell.is_gru:
        inputs = inputs + bias[0][0]
        recurrent_bias = [bias[0][1]]
    elif bias:
        inputs = ops.add(inputs, bias[0])
    loop = _Loop(cell, len(states))
    masks = [] if mask is None else [mask]
    tensors = [*states, inputs, recurrent_kernel, *recurrent_bias]
    outputs, *states = layer_kernels.with_short_backward(
        loop.forward, loop.backward, tensors, masks
    )
    return [outputs], states


def _times(x: Tensor, matrix: Tensor) -> Tensor:
    """Multiplies the rows of all time steps by a matrix, in a single product."""
    steps, rows, width = ops.shape(x)
    product = ops.matmul(ops.reshape(x, (-1, width)), matrix)
    return ops.reshape(product, (steps, rows, matrix.shape[-1]))


class _Loop(NamedTuple):
    """Runs the forward and the backward pass over the time steps.

    Their tensors are the initial states, the inputs times the kernel, the recurrent kernel, and a
    GRU's recurrent bias if it has one. `masks` is a list with the mask, or an empty one.
    """

    cell: _Cell
    state_count: int

    def forward(self, tensors: Tensors, masks: Tensors) -> Results:
        """Returns the outputs and the last states, and keeps the arguments of each `_step`."""
        initial = tensors[: self.state_count]
        inputs, kernel, *bias = tensors[self.state_count :]

        def advance(states: Tensors, step: Any) -> Results:
            recurrent = states[0] @ kernel
            if bias:
                recurrent = recurrent + bias[0]
            # Of an LSTM's two products, only the sum matters.
            gates = [inputs[step], recurrent] if self.cell.is_gru else [inputs[step] + recurrent]
            new = fusion.fused(_step, [*gates, *states], [mask[step] for mask in masks], self.cell)
            return new, [gates[-1], *states]

        last, kept = trainer.scan(advance, initial, ops.shape(inputs)[0])
        outputs = ops.concatenate([kept[1][1:], last[0][None]], 0)
        return [outputs, *last], kept

    def backward(self, tensors: Tensors, masks: Tensors, kept: Tensors, grads: Tensors) -> Tensors:
        """Returns the gradients of the first states, the inputs and the recurrent weights.

        The loop back through time computes only the gradients of the gates. One product over all
        time steps then gives the recurrent kernel's gradient.
        """
        inputs, kernel, *bias = tensors[self.state_count :]
        arguments = [inputs, *kept] if self.cell.is_gru else kept
        steps = ops.shape(inputs)[0]
        transposed = ops.transpose(kernel)

        def go_back(later: Tensors, number: Any) -> Results:
            step = steps - 1 - number
            given = [argument[step] for argument in arguments]
            later = [later[0] + grads[0][step], *later[1:]]
            found = fusion.gradients(_step, given, [mask[step] for mask in masks], later, self.cell)
            of_gates = found[: -len(later)]
            of_hidden, *of_carry = found[-len(later) :]
            return [of_hidden + of_gates[-1] @ transposed, *of_carry], of_gates

        of_states, of_gates = trainer.scan(go_back, grads[1:], steps)
        of_gates = [ops.flip(each, 0) for each in of_gates]
        of_recurrent = ops.reshape(of_gates[-1], (-1, kernel.shape[1]))
        hidden = ops.reshape(kept[1], (-1, kernel.shape[0]))
        of_weights = [ops.transpose(hidden) @ of_recurrent]
        if bias:
            of_weights.append(ops.cast(ops.sum(formats.to_float32(of_recurrent), 0), kernel.dtype))
        return [*of_states, of_gates[0], *of_weights]


def _step(floats: Tensors, mask: Tensors, cell: _Cell) -> Tensors:
    """Returns the new states from one step's products and the old states.

    Masked rows keep their old states.
    """
    gate = cell.recurrent_activation
    activation = cell.activation
    if cell.is_gru:
        inputs, recurrent, *old = floats
        x_update, x_reset, x_new = ops.split(inputs, 3, -1)
        h_update, h_reset, h_new = ops.split(recurrent, 3, -1)
        update = gate(x_update + h_update)
        candidate = activation(x_new + gate(x_reset + h_reset) * h_new)
        new = [update * old[0] + (1 - update) * candidate]
    else:
        gates, *old = floats
        admit, forget, candidate, output = ops.split(gates, 4, -1)
        carry = gate(forget) * old[1] + gate(admit) * activation(candidate)
        new = [gate(output) * activation(carry), carry]
    if mask:
        return [backend.where(mask[0], *pair) for pair in zip(new, old, strict=True)]
    return new
