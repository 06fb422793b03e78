"""Loops as PyTorch's users write them."""

import keras
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import kerasmp
from tests.helpers import (
    assert_close,
    assert_same,
    feed,
    fit,
    make_gradients,
    make_variables,
    mlp,
    regression,
    values,
)
from tests.step.references import compare

O = keras.optimizers  # noqa: E741


def test_a_loop_with_backward_follows_float32(form):
    (x, y), reference = regression(), mlp(O.AdamW(0.01, global_clipnorm=0.1))
    fit(reference, x, y)
    kerasmp.set_global_policy("mixed_float16")
    model, optimizer = mlp(), kerasmp.wrap(O.AdamW(0.01, global_clipnorm=0.1), loss_scale=256)
    for rows in np.split(np.arange(64), 8):
        model.zero_grad()
        error = model(x[rows]).float() - torch.from_numpy(y[rows])
        optimizer.scale_loss(error.square().mean()).backward()
        optimizer.apply([weight.value.grad for weight in model.weights], model.weights)
    assert_close(model.weights, reference.weights, 2e-3)


def test_a_keras_2_loop_is_never_unscaled_twice():
    weight, optimizer = keras.Variable(0.0), kerasmp.wrap(O.SGD(1.0))
    optimizer.get_scaled_loss(3 * weight.value).backward()
    optimizer.apply_gradients([(*optimizer.get_unscaled_gradients([weight.value.grad]), weight)])
    assert weight.numpy() == -3


@pytest.mark.parametrize("cls", [O.Adam, O.Lion])
def test_stateless_apply_gives_applys_results_and_changes_nothing(cls):
    weights, (grads,), optimizer = make_variables(), make_gradients(1), kerasmp.wrap(cls(0.1))
    optimizer.build(weights)
    before = values([*weights, *optimizer.variables])
    new, state = optimizer.stateless_apply(optimizer.variables, grads, weights, scaled=False)
    assert_same([*weights, *optimizer.variables], before)
    optimizer.apply(grads, scaled=False)
    assert_same([*new, *state], [*weights, *optimizer.variables])


def test_a_sparse_gradient_acts_as_its_dense_self():
    weight, grad = keras.Variable("zeros", (3, 2)), torch.tensor([[1.0, 2], [0, 0], [3, 4]])
    kerasmp.wrap(O.SGD(1.0)).apply([grad.to_sparse(1)], [weight], scaled=False)
    assert_same([weight], [-grad])


def test_a_weight_that_is_laid_out_otherwise_follows_bare():
    results = []
    for optimizer in (kerasmp.wrap(O.Adam(0.1)), O.Adam(0.1)):
        weight = keras.Variable(torch.nn.Parameter(torch.arange(24.0).reshape(4, 6).T))
        for (grad,) in make_gradients(2, [(6, 4)]):
            feed(optimizer, [grad], [weight])
        results.append([weight])
    assert_close(*results)


@pytest.mark.parametrize("cls", [O.AdamW, lambda **options: O.SGD(momentum=0.9, **options)])
def test_tensors_that_are_updated_in_pieces_follow_bare(form, cls):
    def make():
        optimizer = cls(learning_rate=0.01, weight_decay=0.5, clipnorm=100.0)
        optimizer.exclude_from_weight_decay(var_names=["w2"])
        return optimizer

    shapes = [(700, 800), (), (600, 500), (0, 2), (3,)]
    compare(make, make_gradients(2, shapes), lambda: make_variables(shapes))


def test_the_guard_restores_a_torch_modules_buffers():
    x, y = regression()
    x[20, 0], means = np.nan, []
    for keep in (np.arange(64), np.r_[0:16, 24:64]):
        keras.utils.set_random_seed(0)
        norm = torch.nn.BatchNorm1d(4)
        stack = [
            keras.layers.TorchModuleWrapper(norm, output_shape=(None, 4)),
            keras.layers.Dense(1),
        ]
        model = keras.Sequential([keras.Input((4,)), *stack])
        model.compile(kerasmp.wrap("sgd"), "mse")
        fit(model, x[keep], y[keep], kerasmp.NumericsGuard())
        means.append([norm.running_mean, norm.running_var, norm.num_batches_tracked])
    assert_same(*means)


class HostReads(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.__name__.startswith(
            ("_local_scalar_dense", "is_nonzero", "nonzero", "equal")
        )
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("make", "options", "reads"),
    [
        (lambda: O.AdamW(global_clipnorm=1.0, use_ema=True, ema_overwrite_frequency=2), {}, 0),
        (
            lambda: O.SGD(momentum=0.9, clipnorm=1.0),
            {"loss_scale": "logmax", "on_nonfinite": "zero"},
            0,
        ),
        (kerasmp.CompactAdam, {"loss_scale": 8}, 0),
        (lambda: O.Adam(gradient_accumulation_steps=2), {}, 1),
    ],
)
def test_the_accelerator_form_reads_nothing_on_the_host_but_a_windows_end(
    selecting, make, options, reads
):
    weights, optimizer = make_variables(dtype="float16"), kerasmp.wrap(make(), **options)
    first, second = make_gradients(2)
    feed(optimizer, first, weights)
    with HostReads() as seen:
        feed(optimizer, second, weights)
    assert (seen.count, int(optimizer.iterations)) == (reads, 2 - reads)


@pytest.mark.slow_on("torch")
@pytest.mark.filterwarnings("ignore")  # PyTorch's compiler has much to say of Keras.
def test_a_compiled_fit_follows_an_eager_one():
    x, y = regression(32)
    x[9, 0], results = np.nan, []
    for jit_compile in (True, False):
        model = mlp(kerasmp.wrap("adam"), jit_compile=jit_compile)
        logger = kerasmp.LossScaleLogger()
        fit(model, x, y, logger, kerasmp.NumericsGuard())
        fit(model, *regression(16))
        results.append([*model.weights, logger.history["skipped"]])
    assert_close(*results, 1e-5)
    assert list(results[0][-1]) == [False, True, False, False]
