"""Runs one layer as a training step would, and takes all that a step can learn from it."""

import contextlib
import types

import keras
import numpy as np
from keras import ops

from kerasmp._keras import views
from kerasmp._keras.records import note
from kerasmp.fast_layers import serving
from kerasmp.plan import step_plan
from tests.helpers import BACKEND, numpy

TOLERANCES = {"float32": 3e-4, "mixed_float16": 8e-3, "mixed_bfloat16": 5e-2}


def rounded(array):
    """Numbers that all three formats hold exactly."""
    return np.asarray(array, "float32").astype("bfloat16").astype("float32")


def served(layer):
    """A model with the stages of one that has a wrapped optimizer, and that layer in it."""
    model = keras.Sequential([layer])
    serving.serve_attention(model)
    serving.serve_16_bit_step(model)
    for each in layer._flatten_layers():
        if each.compute_dtype == "float32":  # As a 16-bit plan leaves a layer that gains nothing.
            note(each, reason=views.NO_GAIN)
    return model


def gradients(function, tensors):
    """Returns the gradients of the function's first result, and its second. Calls can be nested."""
    if BACKEND == "jax":
        import jax

        return jax.grad(function, has_aux=True)(tensors)
    if BACKEND == "torch":
        import torch

        loss, further = function(tensors)
        found = torch.autograd.grad(loss, tensors, create_graph=True, materialize_grads=True)
        return list(found), further
    import tensorflow as tf

    with tf.GradientTape() as tape:
        tape.watch(tensors)
        loss, further = function(tensors)
    return tape.gradient(loss, tensors, unconnected_gradients="zero"), further


def first_gradients(function, tensors):
    """As `gradients`, in a backward pass that nothing will differentiate."""
    if BACKEND != "torch":
        return gradients(function, tensors)
    import torch

    loss, further = function(tensors)
    return list(torch.autograd.grad(loss, tensors, materialize_grads=True)), further


def as_in_fit(function, arrays, unknown_axes=()):
    """Calls the function as the backend's `fit` calls a step. TensorFlow is not told some sizes."""
    if BACKEND == "jax":
        import jax

        return jax.jit(function)(arrays)
    if BACKEND == "torch":
        import torch

        return function([torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in arrays])
    import tensorflow as tf

    def spec(x, unknown):
        return tf.TensorSpec([None if i in unknown else n for i, n in enumerate(x.shape)], x.dtype)

    unknowns = [*unknown_axes, *[()] * len(arrays)]
    signature = [list(map(spec, arrays, unknowns))]
    return tf.function(function, input_signature=signature, autograph=False)(arrays)


def measure(layer, inputs, call, *, is_fast, second=False, unknown_axes=()):
    """Returns the outputs, the new state, and the first or second derivatives for the inputs and
    the weights. `call(layer, *tensors)` runs the layer."""
    model = served(layer) if is_fast else None
    weights, count = layer.trainable_variables, len(inputs)

    forms = []

    def loss(tensors):
        with keras.StatelessScope(list(zip(weights, tensors[count:], strict=True))):
            outputs = keras.tree.flatten(call(layer, *tensors[:count]))
            state = [ops.convert_to_tensor(v) for v in layer.non_trainable_weights]
        forms[:] = [(tuple(y.shape), ops.dtype(y)) for y in outputs]
        outputs = [ops.cast(output, "float32") for output in outputs]
        return sum(ops.sum(y * (_pattern(y) + y / 16)) for y in outputs), (outputs, state)

    def penalty(tensors):
        found, further = gradients(loss, tensors)
        return sum(ops.sum(ops.square(g)) for g in found[:count]) / 16, further

    def step(tensors):
        with step_plan.running(model) if is_fast else contextlib.nullcontext():
            return first_gradients(penalty if second else loss, tensors)

    arrays = [*inputs, *map(numpy, weights)]
    found = as_in_fit(step, arrays, [unknown_axes] * count)
    grads, (outputs, state) = keras.tree.map_structure(numpy, found)
    return types.SimpleNamespace(outputs=outputs, state=state, gradients=grads, forms=forms)


def _pattern(y):
    places = ops.arange(ops.size(y), dtype="int32")
    return ops.reshape(ops.cast(places * 7 % 11 - 4, "float32") / 8, ops.shape(y))


def pair(make, policy, inputs, call, random):
    """A layer in that policy and one in float32, with the same random weights."""
    layers = make(policy), make("float32")
    for layer in layers:
        call(layer, *(keras.KerasTensor(x.shape) for x in inputs))
    weights = [
        rounded(
            random.uniform(0.5, 1.5, w.shape) if is_scale(w) else random.normal(0, 0.4, w.shape)
        )
        for w in layers[0].weights
    ]
    for layer in layers:
        layer.set_weights(weights)
    return layers


def is_scale(weight):
    return weight.name in ("gamma", "scale", "moving_variance")


def assert_near(found, expected, tolerance, what=""):
    for name in ("outputs", "state", "gradients"):
        pairs = list(zip(getattr(found, name), getattr(expected, name), strict=True))
        largest = max((np.linalg.norm(right) for _, right in pairs), default=0)
        for index, (own, right) in enumerate(pairs):
            assert own.shape == right.shape
            # Some true gradients are zero, such as that of a key's bias.
            size = np.linalg.norm(right)
            size = max(size if size > 1e-3 * largest else largest / 2, 0.05 * largest, 1e-2)
            limit = TOLERANCES["float32"] if name == "state" else tolerance
            assert np.linalg.norm(own - right) <= limit * size, f"{name}[{index}] of {what}"


def hold_against_stock(make, policy, inputs, call, random, **options):
    fast, stock = pair(make, policy, inputs, call, random)
    found = measure(fast, inputs, call, is_fast=True, **options)
    expected = measure(stock, inputs, call, is_fast=False, second=options.get("second", False))
    if not options.get("unknown_axes"):  # Later layers may need the sizes while they are traced.
        assert found.forms == [(shape, fast.compute_dtype) for shape, _ in expected.forms]
    tolerance = TOLERANCES[policy] * (3 if options.get("second") else 1)
    assert_near(found, expected, tolerance, f"{fast.get_config()} on {inputs[0].shape}, {options}")
