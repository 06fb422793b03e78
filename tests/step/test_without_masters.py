"""`master_weights=False`, and the slices in which large variables are updated."""

import keras
import numpy as np
import pytest
from keras import ops

import kerasmp
from kerasmp.backend import xla_sweep
from kerasmp.step import rounding
from tests.helpers import (
    assert_close,
    assert_same,
    compiled,
    compiled_feed,
    feed,
    make_gradients,
    make_variables,
    numpy,
    saved_state,
    sparse_gradient,
    tensor,
    values,
)
from tests.step.references import numpy_adafactor, numpy_adam

SGD, Adam, AdamW = keras.optimizers.SGD, keras.optimizers.Adam, keras.optimizers.AdamW
RULES = {
    "adam": lambda: Adam(1e-4, amsgrad=True, clipvalue=0.5),
    "adamw": lambda: AdamW(1e-4, weight_decay=1.0, global_clipnorm=1.0),
    "sgd": lambda: SGD(1e-4, momentum=0.9, nesterov=True),
    "compact": lambda: kerasmp.CompactAdam(1e-4, gradient_accumulation_steps=2),
    "8 bits": lambda: kerasmp.CompactAdam(1e-4, bits=8, use_ema=True),
    "adafactor": lambda: kerasmp.HybridAdafactor(1e-4),
}


def without_masters(inner, **options):
    return kerasmp.wrap(inner, master_weights=False, **options)


def wide(value):
    return numpy(value).astype("float64")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_rounding_picks_a_neighbour_and_is_right_on_average(dtype):
    x = np.geomspace(2e-8, 6e4, 64).astype("float32") * ([1, -1] * 32)
    many = tensor(np.tile(x, (8192, 1)))
    rounded = wide(rounding.whole_to_16_bits(many, dtype, tensor(3, "int32")))
    low, high = rounded.min(0), rounded.max(0)
    assert ((low <= x) & (x <= high)).all()
    assert np.isin(((low + high) / 2).astype(dtype).astype("float64"), [low, high]).all()
    assert (np.abs(rounded.mean(0) - x) <= 0.025 * (high - low) + 3e-4 * np.abs(x)).all()

    exact = tensor(rounded[:512])
    assert_same([rounding.whole_to_16_bits(exact, dtype, tensor(4, "int32"))], [exact])
    huge = wide(rounding.whole_to_16_bits(tensor([3.4e38] * 99), dtype, tensor(5, "int32")))
    assert set(huge) == {65504.0 if dtype == "float16" else (2 - 2**-7) * 2.0**127}


def test_the_noise_differs_between_variables_steps_and_neighbours():
    weights = [keras.Variable("ones", (16384,), "bfloat16") for _ in range(2)]
    optimizer, moves = without_masters(SGD(2.0**-9)), []
    for _ in range(2):  # Half a step down, so each element tosses a coin.
        feed(optimizer, [ops.ones(16384)] * 2, weights)
        moves += [wide(weight) < 1 for weight in weights]
        for weight in weights:
            weight.assign(ops.ones(16384))
    moves += [np.roll(moves[0], 1), np.roll(moves[0], 128)]
    assert np.abs(np.mean(moves, 1) - 0.5).max() < 0.02
    assert np.abs(np.corrcoef(moves) - np.eye(6)).max() < 0.04


@pytest.mark.parametrize("name", RULES)
def test_updates_below_the_last_bit_follow_float32_on_average(name):
    dtype = "float16" if name in ("adam", "sgd") else "bfloat16"
    weight, twin = (keras.Variable("ones", (128, 128), each) for each in (dtype, "float32"))
    optimizer, bare = without_masters(RULES[name](), loss_scale=8), RULES[name]()
    steps = compiled_feed(optimizer, [weight]), compiled_feed(bare, [twin])
    for (grad,) in make_gradients(20, [(128, 128)]):
        for step in steps:
            step([grad + 2])
    assert 1 - wide(weight).mean() == pytest.approx(1 - wide(twin).mean(), rel=0.06)
    assert optimizer.master(weight) is weight
    assert len([v for v in saved_state(optimizer) if v.ndim]) == len(bare.variables[2:])


@pytest.mark.parametrize("name", ["adamw", "8 bits", "adafactor"])
def test_a_skipped_step_changes_nothing(form, name):
    shapes = [(128, 64), (5,)]
    weights, optimizer = make_variables(shapes, "bfloat16"), without_masters(RULES[name]())
    step, (good, bad) = compiled_feed(optimizer, weights), make_gradients(2, shapes)
    step(good)
    before = values([*weights, *optimizer.inner_optimizer.variables])
    step([bad[0], bad[1] * np.inf])
    assert_same([*weights, *optimizer.inner_optimizer.variables], before)
    assert int(optimizer.scaler.skipped_steps) == 1


LARGE = [(1031, 523)]  # Several slices and a rest, on every backend.


@pytest.mark.parametrize("name", ["adam", "hybrid_adafactor"])
def test_slices_of_a_large_variable_follow_numpy_on_its_master(form, name, monkeypatch):
    monkeypatch.setattr(xla_sweep, "ACCELERATOR_SLICE", 2**18)
    (weight,) = make_variables(LARGE, "float16")
    optimizer, start = kerasmp.wrap(kerasmp.get_optimizer(name, learning_rate=0.01)), wide(weight)
    step = compiled(lambda grad: optimizer.apply([grad], scaled=False), optimizer, [weight])
    grads = [ops.cast(grad, "float16") for (grad,) in make_gradients(3, LARGE)]
    for grad in grads:
        step(grad)
    rule = numpy_adam if name == "adam" else numpy_adafactor
    assert_close([optimizer.master(weight)], [rule(start, list(map(wide, grads)), 0.01)])
    assert np.mean(numpy(weight) != numpy(optimizer.master(weight)).astype("float16")) < 1e-4
    assert float(optimizer.scaler.grad_norm) == pytest.approx(np.linalg.norm(wide(grads[-1])), 1e-4)


def test_the_noise_and_the_blocks_do_not_depend_on_the_slices():
    """The first rows of a large variable end as a small variable of just those rows does."""
    (large,), grads = make_variables([(1100, 512)], "bfloat16"), make_gradients(3, [(1100, 512)])
    small = keras.Variable(ops.copy(large[:1050]))
    for weight in (large, small):
        step = compiled_feed(without_masters(kerasmp.CompactAdam(0.01, bits=8)), [weight])
        for (grad,) in grads:
            step([grad[: weight.shape[0]]])
    assert np.mean(wide(large)[:1050] != wide(small)) < 1e-3


@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize("make", [lambda: SGD(0.01), lambda: kerasmp.CompactAdam(0.01, bits=8)])
def test_a_sparse_gradient_gives_what_the_dense_one_does(form, make):
    import tensorflow as tf

    shape = (4099, 40) if form == "branching" else (6, 4)
    (weight,), (twin,) = (make_variables([shape], "bfloat16") for _ in range(2))
    start, optimizers = wide(weight), [without_masters(make()) for _ in range(2)]
    for seed, rows in enumerate([[1, 3, 1], [shape[0] - 1, 3, 3, 0]]):
        grad = sparse_gradient(rows, shape, seed)
        feed(optimizers[0], [grad], [weight])
        feed(optimizers[1], [tf.convert_to_tensor(grad)], [twin])
    assert np.mean(wide(weight) != wide(twin)) < 1e-4
    assert set(np.nonzero(wide(weight) != start)[0]) == {0, 1, 3, shape[0] - 1}


@pytest.mark.backends("tensorflow")
def test_a_large_sparse_table_follows_keras_adam():
    (weight,), (twin,) = (make_variables([(4099, 40)]) for _ in range(2))
    optimizer, bare = kerasmp.wrap(AdamW(0.01, clipvalue=1.0)), AdamW(0.01, clipvalue=1.0)
    for seed, rows in enumerate([[1, 4098, 1], list(range(0, 4099, 50)), [7]]):
        feed(optimizer, [sparse_gradient(rows, (4099, 40), seed)], [weight])
        bare.apply([sparse_gradient(rows, (4099, 40), seed)], [twin])
    assert_close([weight], [twin])


def test_constraints_and_the_average_act_on_the_16_bit_weight():
    class Floor(keras.constraints.Constraint):
        def __call__(self, value):
            return ops.maximum(value, 0.99)

    weight = keras.Variable("ones", (4096,), "bfloat16")
    weight.constraint = Floor()
    optimizer = without_masters(SGD(1e-3, use_ema=True, ema_momentum=0.5))
    step = compiled_feed(optimizer, [weight])
    for _ in range(5):
        step([ops.ones(4096)])
    trained = wide(weight)
    assert trained.min() > 0.985
    with optimizer.ema_weights():
        assert wide(weight).mean() - trained.mean() == pytest.approx(8e-4, rel=0.3)
    assert_same([weight], [trained])


class Mine(Adam):
    pass


@pytest.mark.parametrize("inner", [keras.optimizers.Lion, Mine])
def test_another_optimizer_is_refused_with_the_remedy(inner):
    with pytest.raises(ValueError, match=f"one of Adam, .*{inner.__name__}.*leave `master_w"):
        without_masters(inner())


def test_an_optimizer_cannot_gain_or_lose_its_masters():
    optimizer = kerasmp.wrap(Adam())
    optimizer.build(make_variables(dtype="float16"))
    with pytest.raises(ValueError, match=r"`master_weights=True`.*Wrap an unbuilt one"):
        without_masters(optimizer.inner_optimizer)
