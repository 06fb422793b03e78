"""Computes batch, group, layer and RMS normalization without keeping a float32 copy.

Keras spells each norm out as several float32 ops, and keeps their results for the backward pass.
These stages use the framework's kernel. Where it has none, `_normalized` does the work, with a
backward pass that needs only the input and the statistics.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops

from kerasmp._internal import formats
from kerasmp.backend import Tensor, layer_kernels
from kerasmp.backend.interfaces.training import Results, Tensors
from kerasmp.fast_layers.conditions import is_in_16_bit_step, is_plain

Proceed = Callable[..., Any]


def batch_norm(
    proceed: Proceed, layer: keras.Layer, /, inputs: Any, training: Any = None, mask: Any = None
) -> Any:
    """Computes `BatchNormalization` with the backend's kernel, and updates its statistics."""
    is_special = mask is not None or layer.synchronized or getattr(layer, "renorm", False)
    if is_special or not _serves(layer, inputs) or layer.epsilon <= 0:
        return proceed(layer, inputs, training=training, mask=mask)
    x = _with_last(inputs, layer.axis)
    gamma, beta = _weights(layer.gamma, layer.beta, x.shape[-1])
    mean = ops.cast(layer.moving_mean, "float32")
    variance = ops.cast(layer.moving_variance, "float32")
    outputs = None
    if not (training and layer.trainable):
        outputs = layer_kernels.frozen_batch_norm(x, gamma, beta, mean, variance, layer.epsilon)
    else:
        batch = layer_kernels.batch_norm(x, gamma, beta, layer.epsilon)
        if batch:
            outputs = batch.outputs
            share = 1.0 - layer.momentum
            layer.moving_mean.assign(mean * layer.momentum + batch.mean * share)
            layer.moving_variance.assign(variance * layer.momentum + batch.variance * share)
    if outputs is None:
        return proceed(layer, inputs, training=training, mask=mask)
    return ops.cast(_with_last_at(outputs, layer.axis), layer.compute_dtype)


def group_norm(proceed: Proceed, layer: keras.Layer, /, inputs: Any) -> Any:
    # With any other negative axis, Keras takes its statistics over other elements than the groups',
    # so that is left to Keras.
    if not (_serves(layer, inputs) and (layer.axis == -1 or layer.axis > 0)):
        return proceed(layer, inputs)
    x = _with_last(inputs, layer.axis)
    gamma, beta = _weights(layer.gamma, layer.beta, x.shape[-1])
    outputs = layer_kernels.group_norm(x, layer.groups, gamma, beta, layer.epsilon)
    if outputs is None:
        count, *positions, channels = ops.shape(x)
        samples = ops.reshape(x, (count, math.prod(positions), channels))
        outputs = _normalized(samples, gamma, beta, _Settings(layer.groups, layer.epsilon, True))
        outputs = ops.reshape(outputs, ops.shape(x))
    return ops.cast(_with_last_at(outputs, layer.axis), layer.compute_dtype)


def layer_norm(proceed: Proceed, layer: keras.Layer, /, inputs: Any) -> Any:
    rows = None if layer.rms_scaling else _as_rows(layer, inputs)
    if rows is None:
        return proceed(layer, inputs)
    gamma, beta = _weights(layer.gamma, layer.beta, rows.shape[-1])
    outputs = layer_kernels.layer_norm(rows, gamma, beta, layer.epsilon)
    if outputs is None:
        outputs = _normalized(rows, gamma, beta, _Settings(1, layer.epsilon, True))
    return ops.cast(ops.reshape(outputs, ops.shape(inputs)), layer.compute_dtype)


def rms_norm(proceed: Proceed, layer: keras.Layer, /, x: Any) -> Any:
    rows = None if layer.epsilon is None else _as_rows(layer, x)
    if rows is None:
        return proceed(layer, x)
    gamma, beta = _weights(layer.scale, None, rows.shape[-1])
    outputs = layer_kernels.rms_norm(rows, gamma, layer.epsilon)
    if outputs is None:
        outputs = _normalized(rows, gamma, beta, _Settings(1, layer.epsilon, False))
    return ops.reshape(outputs, ops.shape(x))


def _serves(layer: keras.Layer, x: Any) -> bool:
    if layer_kernels.is_compiling() or not is_in_16_bit_step(layer):
        return False
    return is_plain(x) and len(x.shape) > 1 and layer_kernels.allows_own_backward()


def _with_last(x: Tensor, axis: int) -> Tensor:
    """Moves an axis of the tensor to the end."""
    return x if axis in (-1, len(x.shape) - 1) else ops.moveaxis(x, axis, -1)


def _with_last_at(x: Tensor, axis: int) -> Tensor:
    """Undoes `_with_last`."""
    return x if axis in (-1, len(x.shape) - 1) else ops.moveaxis(x, -1, axis)


def _as_rows(layer: keras.Layer, x: Any) -> Tensor | None:
    """Returns a matrix with the layer's axes in each row, or None if Keras should take the call."""
    if not _serves(layer, x):
        return None
    rank = len(x.shape)
    axes = [axis % rank for axis in keras.tree.flatten(layer.axis)]
    sizes = tuple(x.shape)[rank - len(axes) :]
    if axes != list(range(rank - len(axes), rank)) or None in sizes:
        return None
    return ops.reshape(x, (-1, math.prod(sizes)))


def _weights(gamma: Any, beta: Any, size: int) -> tuple[Tensor, Tensor]:
    """Returns gamma and beta as float32 vectors, with ones or zeros for one that is missing."""

    def vector(weight: Any, neutral: float) -> Tensor:
        if weight is None:
            return ops.full((size,), neutral, "float32")
        weight = ops.convert_to_tensor(ops.cast(weight, "float32"))
        return weight if len(weight.shape) == 1 else ops.reshape(weight, (size,))

    return vector(gamma, 1.0), vector(beta, 0.0)


class _Settings(NamedTuple):
    groups: int
    epsilon: float
    is_centered: bool


def _normalized(x: Tensor, gamma: Tensor, beta: Tensor, settings: _Settings) -> Tensor:
    """Normalizes each group of channels in each sample.

    `x` is a matrix of samples and channels, or has an axis of positions between those two.
    """

    def forward(tensors: Tensors, _: Tensors) -> Results:
        x, *weights = tensors
        outputs, *statistics = layer_kernels.compiled(_forward, [x], weights, settings)[0]
        return [outputs], statistics

    def backward(tensors: Tensors, _: Tensors, statistics: Tensors, grads: Tensors) -> Tensors:
        x, gamma = tensors[:2]
        rows = [x, *grads, *statistics]
        of_input, of_weights = layer_kernels.compiled(_backward, rows, [gamma], settings)
        return of_input + of_weights

    return layer_kernels.with_short_backward(forward, backward, [x, gamma, beta], [])[0]


def _forward(rows: Tensors, weights: Tensors, settings: _Settings) -> Results:
    """Returns `(x - mean) * scale * gamma + beta`.

    That result is followed by `scale`, and by the mean if there is one.
    """
    gamma, beta = weights
    x = formats.to_float32(rows[0])
    means = []
    if settings.is_centered:
        means = [_of_groups(_of_channels(x), settings)]
        x = x - means[0]
    scale = ops.rsqrt(_of_groups(_of_channels(x * x), settings) + settings.epsilon)
    outputs = x * scale * gamma
    if settings.is_centered:
        outputs = outputs + beta
    return [ops.cast(outputs, rows[0].dtype), scale, *means], []


def _backward(rows: Tensors, weights: Tensors, settings: _Settings) -> Results:
    """Returns the gradient of `x`, and those of `gamma` and `beta`.

    With `n` the normalized input, `g` the result's gradient times gamma, and means over a group:

        gradient of x = scale * (g - mean(g) - n * mean(g * n))
    """
    x, grad, scale, *means = map(formats.to_float32, rows)
    (gamma,) = weights
    normal = (x - means[0] if means else x) * scale
    plain = _of_channels(grad)
    weighted = _of_channels(grad * normal)
    result = grad * gamma - normal * _of_groups(weighted * gamma, settings)
    if means:
        result = result - _of_groups(plain * gamma, settings)
    positions = ops.cast(ops.shape(x)[1] if len(x.shape) == 3 else 1, "float32")
    of_weights = [_total(weighted) * positions, _total(plain) * positions]
    return [ops.cast(result * scale, rows[0].dtype)], of_weights


def _of_channels(x: Tensor) -> Tensor:
    """Returns each channel's mean over the positions, if there are any."""
    return ops.mean(x, 1, keepdims=True) if len(x.shape) == 3 else x


def _of_groups(channels: Tensor, settings: _Settings) -> Tensor:
    """Returns the mean of each channel's group, in a shape that broadcasts to the channels."""
    if settings.groups == 1:
        return ops.mean(channels, -1, keepdims=True)
    size = channels.shape[-1] // settings.groups
    means = ops.mean(ops.reshape(channels, (-1, 1, settings.groups, size)), -1)
    return ops.repeat(means, size, -1)


def _total(channels: Tensor) -> Tensor:
    return ops.sum(ops.reshape(channels, (-1, channels.shape[-1])), 0)
