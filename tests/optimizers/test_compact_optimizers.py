import inspect

import keras
import numpy as np
import pytest

import kerasmp
from kerasmp.backend import trainer
from kerasmp.optimizers import block_codes, packing
from kerasmp.step import rounding
from tests.helpers import (
    assert_close,
    compiled_feed,
    digits,
    feed,
    fit,
    in_executions_of,
    make_gradients,
    make_variables,
    numpy,
    tensor,
    values,
)
from tests.step.references import numpy_adafactor, numpy_adam

SHAPES = [(128, 64), (5,), (3, 2, 4)]


def state_bytes(optimizer, shapes):
    optimizer.build([keras.Variable("zeros", shape) for shape in shapes])
    return sum(variable.numpy().nbytes for variable in optimizer.variables)


def trained(optimizer):
    """The weights after some steps, those before, and each one's gradients."""
    weights, steps = make_variables(SHAPES), make_gradients(12, SHAPES)
    steps[6] = [grad * 30 for grad in steps[6]]  # So that update clipping sets in.
    start = values(weights)
    for grads in steps:
        feed(optimizer, grads, weights)
    return weights, start, [values(grads) for grads in zip(*steps, strict=True)]


@pytest.mark.parametrize("wrap", [kerasmp.wrap, lambda optimizer: optimizer])
@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize("bits", [16, 8])
def test_compact_adam_matches_numpy(wrap, amsgrad, bits):
    weights, start, grads = trained(wrap(kerasmp.CompactAdam(0.01, amsgrad=amsgrad, bits=bits)))
    expected = [numpy_adam(w, g, 0.01, amsgrad) for w, g in zip(start, grads, strict=True)]
    assert_close(weights[1:], expected[1:])
    assert_close(weights[:1], expected[:1], 3e-4 if bits == 16 else 2e-3)


@pytest.mark.parametrize("wrap", [kerasmp.wrap, lambda optimizer: optimizer])
def test_hybrid_adafactor_matches_numpy(wrap):
    weights, start, grads = trained(wrap(kerasmp.HybridAdafactor(0.01)))
    rules = numpy_adafactor, numpy_adam, numpy_adafactor
    assert_close(weights, [f(w, g, 0.01) for f, w, g in zip(rules, start, grads, strict=True)])


def error_against_adam(bits, steps, gradient_at, rows=slice(None)):
    """Of the weights' movement, in those rows of 64."""
    weights = [keras.Variable("zeros", (128, 64)) for _ in range(2)]
    optimizers = kerasmp.CompactAdam(bits=bits), keras.optimizers.Adam()
    feeds = [compiled_feed(o, [w]) for o, w in zip(optimizers, weights, strict=True)]
    for number in range(steps):
        grad = tensor(gradient_at(number).reshape(128, 64))
        for step in feeds:
            step([grad])
    compact, adam = (weight[rows] for weight in values(weights))
    error = np.linalg.norm(compact - adam) / np.linalg.norm(adam)
    print(f"{bits} bits, relative error: {error:.4f}")
    return error


@pytest.mark.slow_on("tensorflow", "jax", "torch")
@pytest.mark.parametrize(("bits", "most"), [(16, 0.01), (8, 0.03)])
def test_compact_adam_stays_near_adam_over_nine_decades_of_gradients(bits, most):
    rng = np.random.default_rng(0)
    sizes, drift = np.logspace(-7, 2, 8192), rng.normal(0, 0.3, 8192)

    def gradient_at(number):  # The second moment must follow the fall.
        return (drift + rng.normal(size=8192)) * sizes * (1 if number < 500 else 0.1)

    assert 0 < error_against_adam(bits, 3000, gradient_at) < most


def test_an_outlier_in_each_block_does_not_spoil_its_neighbours():
    rng = np.random.default_rng(0)
    sizes, drift = np.where(np.arange(8192) % 128, 1e-3, 1e3), rng.normal(0, 0.3, 8192)
    error = error_against_adam(8, 300, lambda _: (drift + rng.normal(size=8192)) * sizes)
    assert error < 0.1


def test_rarely_touched_rows_beside_busy_ones_move_as_in_adam():
    rng = np.random.default_rng(0)

    def gradient_at(number):
        grad = rng.normal(size=(128, 64))
        grad[::2] *= 0.01 * (number % 100 == 0)
        return grad

    assert error_against_adam(8, 300, gradient_at, slice(None, None, 2)) < 0.05


def test_8_bit_codes_are_unbiased_keep_zeros_and_never_make_a_nan_pattern():
    rng = np.random.default_rng(0)
    direction, root = rng.normal(size=128), np.exp(rng.normal(size=128) * 2 - 9)
    direction[:4], root[:2] = [0, 0, 5, -5], 0
    blocks = [tensor(np.tile(x, (4096, 1))) for x in (direction, root)]
    noise = rounding.noise(rounding.places((4096, 128)), tensor(3, "int32"))
    codes, scales = block_codes.pack(*blocks, noise)
    assert np.isfinite(numpy(codes)).all()
    directions, roots = values(block_codes.unpack(codes, scales))
    np.testing.assert_allclose(directions, numpy(blocks[0]), atol=5 / 123)
    np.testing.assert_allclose(roots, numpy(blocks[1]), rtol=0.07)
    np.testing.assert_allclose(directions.mean(0, "float64"), direction, atol=1.5e-3)
    np.testing.assert_allclose(roots.mean(0, "float64"), root, rtol=0.01)
    assert not directions[:, :2].any()


def test_compact_adam_has_adams_arguments_and_checks_bits():
    ours, adams = (
        inspect.signature(c.__init__).parameters
        for c in (kerasmp.CompactAdam, keras.optimizers.Adam)
    )
    assert [(n, p.default) for n, p in ours.items() if n != "bits"] == [
        (n, None if p.default == "adam" else p.default)  # Keras 3.13 gives `name` a default.
        for n, p in adams.items()
    ]
    with pytest.raises(ValueError, match=r"16 or 8\. Received: bits=4"):
        kerasmp.CompactAdam(bits=4)


@pytest.mark.parametrize("signed", [True, False])
def test_packing_is_unbiased_and_never_makes_a_nan_pattern(signed):
    x = np.geomspace(1e-13, 1e5, 64).astype("float32") * ([1, -1] * 32 if signed else 1)
    many = tensor(np.tile(x, (4096, 1)), "float32")
    packed = packing.pack(
        many, rounding.noise(rounding.places(tuple(many.shape)), tensor(3, "int32")), signed=signed
    )
    back = numpy(packing.unpack(packed, signed=signed)).astype("float64")
    np.testing.assert_allclose(back, numpy(many), rtol=2.0**-9 if signed else 2.0**-10)
    np.testing.assert_allclose(back.mean(0), x, rtol=6e-5)
    ends = packing.pack(tensor([0, 1e-30, 1e30]), tensor([-1] * 3, "int32"), signed=signed)
    assert np.isfinite(numpy(ends)).all()
    zero, tiny, huge = numpy(packing.unpack(ends, signed=signed))
    assert (zero == 0, tiny > 0, 1.3e5 < huge < 2**17) == (True, not signed, True)


def test_the_state_is_small():
    shapes = [(1024, 512), (3, 3, 64, 128), (512, 8, 64), (512,)]
    adam = state_bytes(keras.optimizers.Adam(), shapes)
    assert state_bytes(kerasmp.CompactAdam(), shapes) <= 0.51 * adam
    assert state_bytes(kerasmp.CompactAdam(bits=8), shapes) <= 0.265 * adam
    assert state_bytes(kerasmp.HybridAdafactor(), shapes) <= 0.02 * adam


def test_optimizers_by_name():
    assert isinstance(kerasmp.get_optimizer("AdamW"), keras.optimizers.AdamW)
    assert kerasmp.get_optimizer("compact_adam", beta_1=0.5).beta_1 == 0.5
    assert kerasmp.get_optimizer("hybrid_adafactor").global_clipnorm is None
    assert kerasmp.get_optimizer("bs_adafactor").global_clipnorm == 1
    assert kerasmp.get_optimizer("bs_adam", clipvalue=2.0).global_clipnorm is None
    assert type(kerasmp.wrap("bs_adam").inner_optimizer) is kerasmp.CompactAdam


def digits_accuracy(policy, optimizer, epochs=30, **options):
    (x, y), test = digits()
    keras.utils.set_random_seed(0)
    with kerasmp.Policy(policy).scope():
        layers = [keras.layers.Dense(128, "relu"), keras.layers.Dense(10)]
        model = keras.Sequential([keras.Input((64,)), *layers])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        wrapped = optimizer if policy == "float32" else kerasmp.wrap(optimizer, **options)
        model.compile(wrapped, loss, metrics=["accuracy"], **in_executions_of(42))
    fit(model, x, y, batch_size=32, epochs=epochs)
    return model.evaluate(*test, verbose=0)[1]


@pytest.mark.slow_on("tensorflow", "jax", "torch")
def test_every_recipe_learns_the_digits_as_float32_adam_does():
    reference = digits_accuracy("float32", keras.optimizers.Adam(3e-3))
    found = {
        (policy, name): digits_accuracy(policy, kerasmp.get_optimizer(name, learning_rate=3e-3))
        for policy, name in [
            ("float16", "adam"),
            ("bfloat16", "adam"),
            ("mixed_float16", "compact_adam"),
            ("mixed_float16", "hybrid_adafactor"),
        ]
    }
    print(reference, found)
    assert reference > 0.95
    assert found == pytest.approx(dict.fromkeys(found, reference), abs=0.015)


@pytest.mark.slow_on("tensorflow", "jax", "torch")
def test_8_bits_without_masters_learn_the_digits_where_rounding_to_nearest_fails(
    monkeypatch, request
):
    reference = digits_accuracy("float32", keras.optimizers.Adam(1e-4), 100)
    lean = digits_accuracy("bfloat16", kerasmp.CompactAdam(1e-4, bits=8), 100, master_weights=False)
    monkeypatch.setattr(rounding, "to_16_bits", lambda x, dtype, _: keras.ops.cast(x, dtype))
    trainer.forget_traces()  # They have the real rounding in them, and afterwards this one.
    request.addfinalizer(trainer.forget_traces)
    nearest = digits_accuracy("bfloat16", keras.optimizers.Adam(1e-4), 100, master_weights=False)
    print(reference, lean, nearest)
    assert lean == pytest.approx(reference, abs=0.015)
    assert nearest < reference - 0.1


@pytest.mark.backends("jax", "torch")
@pytest.mark.parametrize("name", ["compact_adam", "hybrid_adafactor"])
def test_a_bare_stateless_apply_leaves_the_values_that_it_is_given(name):
    optimizer, weights = kerasmp.get_optimizer(name), make_variables(SHAPES)
    optimizer.build(weights)
    state, start = ([tensor(v.numpy(), v.dtype) for v in g] for g in (optimizer.variables, weights))
    before = values([*state, *start])
    moved, _ = optimizer.stateless_apply(state, make_gradients(1, SHAPES)[0], start)
    assert_close([*state, *start], before, 0)
    assert not np.array_equal(numpy(moved[0]), numpy(start[0]))


@pytest.mark.parametrize(
    "options",
    [{}, {"epsilon": 0.0}, {"beta_2": 0.0, "epsilon": 1e-30}, {"beta_1": 0.0, "amsgrad": True}],
    ids=str,
)
def test_8_bits_are_finite_wherever_adam_is(options):
    rng = np.random.default_rng(0)
    grads = rng.normal(size=(8, 8200)) * 10.0 ** rng.uniform(-3, 3, 8200)
    for extreme in (0, 1e-30, 1e15, 3e19, -3e38, 3e38):
        grads[rng.random(grads.shape) < 0.002] = extreme
    grads[:, :200:7] = 0
    finite = []
    for inner in (keras.optimizers.Adam(**options), kerasmp.CompactAdam(bits=8, **options)):
        weights = make_variables([(8200,)])
        step = compiled_feed(kerasmp.wrap(inner, loss_scale=1), weights)
        for grad in grads:
            step([tensor(grad)])
        finite.append(np.isfinite(numpy(weights[0])))
    assert finite[0].mean() > 0.9 and finite[1][finite[0]].all()


def test_one_huge_gradient_does_not_spoil_adafactors_matrix():
    weights, grads = make_variables([(8, 8)]), np.ones((3, 8, 8))
    grads[1, 2, 3] = 3e38
    step = compiled_feed(kerasmp.wrap(kerasmp.HybridAdafactor(), loss_scale=1), weights)
    for grad in grads:
        step([tensor(grad)])
    assert np.isfinite(numpy(weights[0])).all()
