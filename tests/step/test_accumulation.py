import functools

import keras
import numpy as np
import pytest
from keras import ops

import kerasmp
from tests.helpers import (
    BACKEND,
    MODES,
    assert_close,
    compiled,
    feed,
    fit,
    make_gradients,
    make_variables,
    mlp,
    regression,
    tensor,
)

SGD, Adam = keras.optimizers.SGD, keras.optimizers.Adam


@pytest.mark.parametrize(
    ("clipping", "jit_compile"),
    [({}, "auto"), ({"global_clipnorm": 0.05}, BACKEND != "torch")],
    ids=str,
)
def test_four_micro_batches_of_8_are_one_batch_of_32(form, clipping, jit_compile):
    scaler = kerasmp.DynamicScaler(4, growth_steps=3)  # It changes inside the windows.
    inner = SGD(0.1, momentum=0.9, gradient_accumulation_steps=4, **clipping)
    model = mlp(kerasmp.wrap(inner, loss_scale=scaler), jit_compile=jit_compile)
    whole = mlp(kerasmp.wrap(SGD(0.1, momentum=0.9, **clipping)))
    fit(model, *regression(96), batch_size=8)
    fit(whole, *regression(96), batch_size=32)
    assert_close(
        [scaler.grad_norm, *model.weights], [whole.optimizer.scaler.grad_norm, *whole.weights]
    )
    assert (int(scaler.steps), int(model.optimizer.iterations), float(scaler.scale)) == (12, 3, 64)


def test_a_bad_micro_batch_is_dropped_and_the_norm_holds_between_windows(form):
    weight = keras.Variable([0.0])
    optimizer, seen = kerasmp.wrap(SGD(1.0, gradient_accumulation_steps=2)), []
    for grad in [1.0, np.inf, 3.0, np.nan, 10.0, 20.0]:
        feed(optimizer, [tensor([grad])], [weight])
        seen.append((weight.numpy()[0], float(optimizer.scaler.grad_norm)))
    expected = [(0, 0), (0, np.nan), (-2, 2), (-2, np.nan), (-2, 2), (-17, 15)]
    np.testing.assert_array_equal(seen, expected)


@pytest.mark.parametrize("traced", [False, True])
def test_flush_applies_the_average_so_far_and_starts_a_new_window(form, traced):
    ours, theirs, steps = make_variables(), make_variables(), make_gradients(5)
    optimizer, bare = kerasmp.wrap(Adam(0.1, gradient_accumulation_steps=3)), Adam(0.1)
    optimizer.flush()
    flush = compiled(optimizer.flush, optimizer, ours) if traced else optimizer.flush
    for window in (steps[:2], steps[2:]):
        for grads in window:
            feed(optimizer, grads, ours)
        flush()
        flush()
        bare.apply([sum(grads) / len(window) for grads in zip(*window, strict=True)], theirs)
        assert_close(ours, theirs)
    assert (int(optimizer.iterations), int(optimizer.scaler.steps)) == (2, 5)


def test_constraints_hold_from_the_first_micro_batch_as_in_keras(form):
    results = []
    for wrap in (kerasmp.wrap, lambda optimizer: optimizer):
        weights, optimizer = make_variables(), wrap(SGD(0.5, gradient_accumulation_steps=2))
        weights[0].constraint = keras.constraints.NonNeg()
        for grads in make_gradients(2):
            feed(optimizer, grads, weights)
        results.append(weights)
    assert_close(*results)


def test_a_window_set_after_building_is_refused():
    weight, optimizer = keras.Variable([0.0]), kerasmp.wrap("sgd")
    optimizer.build([weight])
    optimizer.gradient_accumulation_steps = 2
    with pytest.raises(ValueError, match="before the optimizer is built"):
        feed(optimizer, [ops.ones(1)], [weight])


TOKENS = np.random.default_rng(0).integers(1, 12, size=(11, 6))
PADDED = np.where(np.arange(6) < np.arange(11)[:, None] % 7, TOKENS, 0)  # Two rows are all padding.
SPARSE = keras.losses.SparseCategoricalCrossentropy
WEIGHTS = np.random.default_rng(1).uniform(0, 5, (11, 6)) ** 2
COUNTS = {
    "ignored labels": (TOKENS, PADDED, None, {"ignore_class": 0}),
    "a mask": (PADDED, TOKENS, None, {}),
    "weights": (TOKENS, TOKENS, WEIGHTS, {"reduction": "mean_with_sample_weight"}),
    "all three": (
        PADDED,
        PADDED[::-1],
        WEIGHTS,
        {"reduction": "mean_with_sample_weight", "ignore_class": 0},
    ),
    "a short batch": (TOKENS, TOKENS, WEIGHTS, {}),
}


def tagger(optimizer, options, **compile_options):
    keras.utils.set_random_seed(0)
    stack = [keras.layers.Embedding(12, 4, mask_zero=True), keras.layers.Dense(12)]
    model = keras.Sequential([keras.Input((6,), dtype="int32"), *stack])
    model.compile(optimizer, SPARSE(from_logits=True, **options), **compile_options)
    return model


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize("kind", COUNTS)
def test_in_fit_a_window_is_the_larger_batch_whatever_its_parts_count(kind, mode, form):
    x, y, weights, options = COUNTS[kind]
    model = tagger(kerasmp.wrap(SGD(1.0, gradient_accumulation_steps=3)), options, **mode)
    fit(model, x, y, batch_size=2, sample_weight=weights)
    fit(whole := tagger(SGD(1.0), options), x, y, batch_size=6, sample_weight=weights)
    assert_close(model.weights, whole.weights, 1e-5)


def test_a_sum_and_single_steps_keep_keras_s_meaning():
    def after(optimizer):
        summed = tagger(optimizer(), {"reduction": "sum"})
        fit(summed, PADDED[:6], TOKENS[:6], batch_size=2)
        single = tagger(optimizer(), {})
        for rows in np.split(np.arange(6), 3):
            single.train_on_batch(PADDED[rows], TOKENS[rows])
        return [*summed.weights, *single.weights]

    stock = functools.partial(SGD, 0.1, gradient_accumulation_steps=3)
    assert_close(after(lambda: kerasmp.wrap(stock())), after(stock), 1e-5)


@pytest.mark.parametrize(
    "kind", ["m.keras", "m.weights.h5", *["checkpoint"] * (BACKEND == "tensorflow")]
)
def test_a_file_from_the_middle_of_a_weighted_window_resumes(kind, tmp_path):
    def build():
        return tagger(kerasmp.wrap(SGD(1.0, gradient_accumulation_steps=3)), {})

    fit(model := build(), PADDED[:4], TOKENS[:4], batch_size=2)
    path, again = str(tmp_path / kind), build()
    if kind == "m.keras":
        model.save(path)
        again = keras.saving.load_model(path)
    elif kind == "m.weights.h5":
        model.save_weights(path)
        again.load_weights(path)
    else:
        checkpoint = pytest.importorskip("tensorflow").train.Checkpoint
        checkpoint(model=model, optimizer=model.optimizer).write(path)
        again.optimizer.build(again.trainable_variables)
        checkpoint(model=again, optimizer=again.optimizer).read(path).expect_partial()
    fit(again, PADDED[4:6], TOKENS[4:6])
    fit(whole := tagger(SGD(1.0), {}), PADDED[:6], TOKENS[:6])
    assert_close(again.weights, whole.weights, 1e-5)


@pytest.mark.parametrize("other", ["unpadded", "a number", "an added loss", "padded alike"])
def test_a_loss_of_several_terms_is_weighed_so_that_no_term_is_spoilt(other):
    """The tokens of the first micro-batch are mostly padding."""
    rng = np.random.default_rng(0)
    x, whole = rng.normal(size=(8, 4)).astype("float32"), rng.integers(3, size=(8, 5))
    padded = np.where((np.arange(8) < 4)[:, None] & (np.arange(5) > 0), -1, whole)
    tokens = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-1)
    target = {"unpadded": whole, "a number": x[:, :1], "padded alike": padded}.get(other)

    def kernel_after(optimizer, batch_size):
        keras.utils.set_random_seed(0)
        inputs, layers = keras.Input((4,)), keras.layers
        penalty = "l2" if other == "an added loss" else None
        head = layers.Dense(1 if other == "a number" else 15, activity_regularizer=penalty)
        first = layers.Reshape((5, 3))(layers.Dense(15)(inputs))
        second = head(inputs) if other == "a number" else layers.Reshape((5, 3))(head(inputs))
        model = keras.Model(inputs, [first, second])
        losses = [tokens, {"a number": "mse", "an added loss": None}.get(other, tokens)]
        model.compile(optimizer, losses)
        fit(model, x, [padded, x if target is None else target], batch_size=batch_size)
        return head.kernel

    found = kernel_after(kerasmp.wrap(SGD(0.1, gradient_accumulation_steps=2)), 4)
    # How Keras averages an added loss differs between its versions, so its own window is the peer.
    peer = (SGD(0.1, gradient_accumulation_steps=2), 4) if target is None else (SGD(0.1), 8)
    assert_close([found], [kernel_after(*peer)], 1e-5)


def test_the_penalty_of_a_weight_does_not_stop_the_counting_of_tokens():
    x, y = regression(8)[0], np.zeros((8, 5), "int32")
    y[:4, 1:] = -1

    def kernel_after(optimizer, batch_size):
        keras.utils.set_random_seed(0)
        head = keras.layers.Dense(15, kernel_regularizer="l2")
        model = keras.Sequential([keras.Input((4,)), head, keras.layers.Reshape((5, 3))])
        model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(True, ignore_class=-1))
        fit(model, x, y, batch_size=batch_size)
        return head.kernel

    found = kernel_after(kerasmp.wrap(SGD(0.1, gradient_accumulation_steps=2)), 4)
    assert_close([found], [kernel_after(SGD(0.1), 8)], 1e-5)
