"""Rules 1 and 2: the weights follow bare `opt`, and a skipped step changes nothing."""

import functools

import keras
import numpy as np
import pytest
from keras import ops

import kerasmp
from kerasmp.optimizers.loss_scale_optimizer import routes_of
from tests.helpers import (
    BACKEND,
    HAS_MUON,
    assert_close,
    assert_same,
    compiled_feed,
    feed,
    make_gradients,
    make_variables,
    numpy,
    sparse_gradient,
    tensor,
    values,
)
from tests.step.references import CLIPPING, O, compare

NAMES = "SGD RMSprop Adam AdamW Adadelta Adagrad Adamax Adafactor Nadam Ftrl Lion Lamb"
BUILT_IN = [getattr(O, n) for n in [*NAMES.split(), "ScheduleFreeAdamW"] if hasattr(O, n)]
BUILT_IN += [O.Muon] if HAS_MUON else []


@pytest.mark.parametrize("clipping", CLIPPING, ids=str)
@pytest.mark.parametrize("cls", BUILT_IN, ids=lambda cls: cls.__name__)
def test_every_built_in_optimizer_follows_its_bare_self(cls, clipping):
    compare(lambda: cls(learning_rate=0.01, **clipping), jit_compile=False)


@pytest.mark.parametrize("cls", [*BUILT_IN, kerasmp.CompactAdam, kerasmp.HybridAdafactor])
def test_every_optimizer_follows_its_bare_self_past_a_bad_step_when_compiled(form, cls):
    ours, theirs, steps = make_variables(), make_variables(), make_gradients(3)
    wrapped, bare = (cls(learning_rate=0.01, weight_decay=0.1) for _ in range(2))
    step = compiled_feed(kerasmp.wrap(wrapped), ours)
    for grads in steps:
        step([grads[0], grads[1] * np.nan, grads[2]])
        step(grads)
        bare.apply(grads, theirs)
    assert_close(ours, theirs)
    assert_close(wrapped.variables, bare.variables, 2e-5)


@pytest.mark.parametrize(
    "jit_compile", ["auto", True, False] if BACKEND == "tensorflow" else ["auto"]
)
@pytest.mark.parametrize(
    "make",
    [
        lambda: O.SGD(0.1, momentum=0.9, nesterov=True, weight_decay=0.1, clipnorm=1.0),
        lambda: O.SGD(O.schedules.ExponentialDecay(0.1, 1, 0.5), momentum=0.5, clipvalue=0.3),
        lambda: O.AdamW(0.01, weight_decay=0.5, beta_2=0.95, epsilon=1e-2, global_clipnorm=1.0),
        lambda: O.Adam(0.01, amsgrad=True),
        lambda: O.Nadam(0.01, use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=3),
    ],
)
def test_options_hold_however_the_step_is_run(form, make, jit_compile):
    compare(make, jit_compile=jit_compile)


class Halved(O.Adam):
    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient, variable, learning_rate / 2)


class Centered(O.SGD):
    def apply(self, grads, trainable_variables=None):
        super().apply([g - ops.mean(g) + 1 for g in grads], trainable_variables)


class Shifted(O.SGD):
    def apply_gradients(self, pairs):
        return super().apply_gradients([(g + 1, v) for g, v in pairs])


class OwnClipping(O.SGD):
    def _clip_gradients(self, grads):
        return [ops.tanh(g) for g in grads]


@pytest.mark.parametrize("cls", [Halved, Centered, Shifted, OwnClipping])
def test_a_users_subclass_keeps_its_meaning(form, cls):
    compare(lambda: cls(0.1, global_clipnorm=1.0))


@pytest.mark.backends("tensorflow", "torch")
def test_the_fused_path_steps_aside_for_what_it_does_not_cover():
    def routes(inner, dtypes=("float32", "float16")):
        optimizer = kerasmp.wrap(inner)
        optimizer.build([keras.Variable("zeros", (2,), dtype, name=dtype) for dtype in dtypes])
        return [route.name for route in routes_of(optimizer).values()]

    replaced = O.Adam()
    replaced.update_step = lambda *_: None
    for inner in (O.Adam(), O.AdamW(), O.SGD(momentum=0.9)):
        assert routes(inner) == ["FUSED", "SLICED"]
    for inner in (O.Adam(amsgrad=True), O.Adam(beta_2=0.99999), kerasmp.CompactAdam()):
        assert routes(inner) == ["SLICED", "SLICED"]
    for inner in (Halved(), replaced, O.Lion()):
        assert routes(inner) == ["OWN", "OWN"]
    assert routes(O.Adam(amsgrad=True), ["float32"]) == ["OWN"]


@pytest.mark.skipif(not hasattr(O, "MultiOptimizer"), reason="This Keras has no MultiOptimizer.")
def test_a_multi_optimizer_follows_its_bare_self(form):
    parts = lambda: (O.SGD(0.1, use_ema=True), {"w0": O.Adam(0.1, clipnorm=1.0)})  # noqa: E731
    compare(lambda: O.MultiOptimizer(O.OptimizerMap(*parts())))


def test_a_missing_gradient_is_left_out_with_kerass_warning():
    steps = [[a, None, c] for a, _, c in make_gradients(2)]
    with pytest.warns(UserWarning, match="Gradients do not exist"):
        compare(lambda: O.AdamW(0.1), steps)
    with pytest.raises(ValueError, match="No gradients provided"):
        feed(kerasmp.wrap("sgd"), [None], make_variables([(2,)]))


@pytest.mark.parametrize("steps", [None, 2])
def test_float8_statistics_are_neither_unscaled_nor_clipped(form, steps):
    weight, statistic = make_variables([(1,), (1,)])
    statistic.overwrite_with_gradient = True
    inner = O.SGD(1.0, global_clipnorm=1.0, gradient_accumulation_steps=steps)
    optimizer, start = kerasmp.wrap(inner, loss_scale=8), weight.numpy()
    optimizer.scale_loss(1.0)
    for amax in [500.0, 300.0][: steps or 1]:
        optimizer.apply([tensor([4.0]), tensor([amax])], [weight, statistic])
    assert_close([weight, statistic], [start - 0.5, [500.0]])


@pytest.mark.parametrize("jit_compile", [False, True] if BACKEND == "tensorflow" else ["auto"])
@pytest.mark.parametrize("size", [1e25, 3e38])
def test_a_gradient_whose_square_overflows_is_still_finite(form, size, jit_compile):
    weight = keras.Variable([0.0, 0.0])
    inner = O.SGD(1.0, global_clipnorm=1e4)
    optimizer = kerasmp.wrap(inner, loss_scale=4, jit_compile=jit_compile)
    optimizer.scale_loss(1.0)
    optimizer.apply([tensor([size, -size])], [weight])
    assert float(optimizer.scaler.grad_norm) == pytest.approx(size / 4 * 2**0.5)
    assert_close([weight], [np.array([-1e4, 1e4]) / 2**0.5])


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize(
    "cls",
    [
        O.AdamW,
        O.Nadam,
        O.SGD,
        functools.partial(O.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
    ],
)
def test_a_skipped_step_changes_nothing_but_the_scaler(form, cls, bad):
    weights, (first, second) = make_variables(dtype="float16"), make_gradients(2)
    optimizer = kerasmp.wrap(cls(0.1, use_ema=True, clipvalue=1.0), jit_compile=False)
    feed(optimizer, first, weights)
    watched = [*weights, *map(optimizer.master, weights), *optimizer.inner_optimizer.variables]
    before = values(watched)
    feed(optimizer, [*second[:2], second[2] + tensor(np.diag([0, bad]))], weights)
    assert_same(watched, before)
    assert (float(optimizer.scaler.scale), int(optimizer.scaler.skipped_steps)) == (2**14, 1)


@pytest.mark.parametrize("steps", [None, 2])
@pytest.mark.parametrize(
    ("mode", "repaired"),
    [("zero", [0, 0, 0, 8, 1e6]), ("saturate", [65504, -65504, 0, 8, 65504])],
)
def test_repaired_gradients_are_measured_clipped_and_applied(form, mode, repaired, steps):
    weight = keras.Variable("zeros", (5,))
    inner = O.SGD(1.0, global_clipnorm=2.0, gradient_accumulation_steps=steps)
    optimizer = kerasmp.wrap(inner, loss_scale=kerasmp.DynamicScaler(8), on_nonfinite=mode)
    optimizer.scale_loss(1.0)
    optimizer.apply([tensor([np.inf, -np.inf, np.nan, 8, 1e6])], [weight])
    optimizer.flush()
    true, scaler = np.array(repaired) / 8, optimizer.scaler
    assert_close(
        [scaler.grad_norm, weight], [np.linalg.norm(true), -2 * true / np.linalg.norm(true)]
    )
    assert (float(scaler.scale), int(scaler.skipped_steps)) == (4, 0)


@pytest.mark.parametrize("seed", range(16))
def test_any_combination_follows_a_float32_reference(form, seed):
    rng = np.random.default_rng(seed)
    pick = lambda *choices: choices[rng.integers(len(choices))]  # noqa: E731
    policy = kerasmp.Policy(
        pick("mixed_float16", "mixed_bfloat16", "float32", "float16", "bfloat16"),
        loss_scale=pick("auto", "logmax", 64, kerasmp.DynamicScaler(256, growth_steps=2)),
    )
    cls, window, ema = pick(O.SGD, O.Adam, O.RMSprop), pick(None, 2, 3), pick(False, True)
    options = pick(*CLIPPING) | {"gradient_accumulation_steps": window}
    options["learning_rate"] = O.schedules.ExponentialDecay(0.02, 3, 0.7)
    ours = make_variables(dtype=policy.variable_dtype)
    theirs = [keras.Variable(numpy(v).astype("float32")) for v in ours]
    bare = cls(**options)
    wrapped = kerasmp.wrap(
        cls(**options, use_ema=ema, ema_momentum=0.6),
        policy=policy,
        jit_compile=pick("auto", False),
    )
    wrapped.build(ours)
    is_sparse, average = pick(False, BACKEND == "tensorflow"), None
    for step, grads in enumerate(make_gradients(14, seed=seed)):
        if is_sparse:
            grads[0] = sparse_gradient(rng.permutation(6)[:3].tolist(), seed=step)
        if rng.random() < 0.25:
            watched = [*ours, *map(wrapped.master, ours), *wrapped.inner_optimizer.variables]
            before = values(watched)
            feed(wrapped, [grads[0], grads[1] * pick(np.inf, np.nan), grads[2]], ours)
            assert_same(watched, before)
            continue
        updates = int(bare.iterations)
        feed(wrapped, grads, ours)
        bare.apply(
            [ops.zeros(v.shape) + g if window else g for g, v in zip(grads, theirs, strict=True)],
            theirs,
        )
        if int(bare.iterations) > updates:
            now = values(theirs)
            average = [0.6 * a + 0.4 * w for a, w in zip(average or now, now, strict=True)]
    assert int(wrapped.iterations) == int(bare.iterations) > 1
    assert_close(map(wrapped.master, ours), theirs, 1e-5)
    assert_same(ours, [ops.cast(wrapped.master(v), v.dtype) for v in ours])
    if ema:
        with wrapped.ema_weights():
            assert_close(map(wrapped.master, ours), average, 1e-5)


@pytest.mark.parametrize(
    "convert",
    [np.array, np.ndarray.tolist, lambda g: g.astype("float64"), lambda g: g.astype("int32")],
)
def test_a_gradient_may_be_anything_that_becomes_a_tensor(convert):
    weight, optimizer = keras.Variable([0.0, 0.0]), kerasmp.wrap(O.SGD(1.0), loss_scale=2)
    optimizer.scale_loss(1)
    optimizer.apply((convert(g) for g in [np.float32([2, 6])]), iter([weight]))
    assert_same([weight], [[-1, -3]])


def test_a_step_leaves_the_gradients_that_it_is_given_as_they_were():
    weights, (grads,) = make_variables(), make_gradients(1)
    before, optimizer = values(grads), kerasmp.wrap(O.Adam(global_clipnorm=0.1))
    optimizer.scale_loss(1.0)
    optimizer.apply(grads, weights)
    assert_same(grads, before)


def test_a_transposed_gradient_and_an_empty_variable_follow_bare():
    shapes = [(6, 4), (0, 3), ()]
    steps = [
        [ops.transpose(tensor(numpy(a).T.copy())), *rest] for a, *rest in make_gradients(2, shapes)
    ]
    compare(lambda: O.Adam(0.1), steps, lambda: make_variables(shapes), loss_scale="logmax")


@pytest.mark.parametrize("dtype", ["complex64", "int32"])
def test_a_variable_that_is_not_real_is_refused_for_that_reason(dtype):
    weight = keras.Variable(np.ones(2, dtype), dtype=dtype, trainable=False, name="odd")
    with pytest.raises(ValueError, match=f"real floating-point.*odd, of dtype {dtype}"):
        kerasmp.wrap("sgd").apply([np.ones(2, dtype)], [weight], scaled=False)


class Shrink(keras.constraints.Constraint):
    def __init__(self, rates):
        self._rates = rates

    def __call__(self, w):
        return w * self._rates[1]


@pytest.mark.parametrize("jit_compile", ["auto", True])
def test_an_eager_loop_sees_objects_that_are_changed_in_place(jit_compile):
    results = []
    for wrap in (lambda o: kerasmp.wrap(o, jit_compile=jit_compile), lambda o: o):
        weights, rates = make_variables(), [0.1, 0.1]
        schedule = O.schedules.PiecewiseConstantDecay([100], rates)
        optimizer, seen = wrap(O.SGD(schedule)), []
        weights[0].constraint = norm = keras.constraints.MaxNorm(100.0, axis=[0])
        changes = [
            lambda: None,
            lambda: setattr(norm, "max_value", 0.5),  # noqa: B023
            lambda: norm.axis.append(1),  # noqa: B023
            lambda: schedule.values.__setitem__(0, 2.0),  # noqa: B023
            lambda: setattr(weights[1], "constraint", Shrink(rates)),  # noqa: B023
            lambda: rates.__setitem__(1, 0.7),  # noqa: B023
        ]
        for change, grads in zip(changes, make_gradients(6), strict=True):
            change()
            feed(optimizer, grads, weights)
            seen += values(weights)
        results.append(seen)
    assert_close(*results)


def test_momentum_can_be_turned_off_in_the_middle_of_a_run():
    weights, twins = make_variables(), make_variables()
    bare, wrapped = keras.optimizers.SGD(0.1, 0.9), kerasmp.wrap(keras.optimizers.SGD(0.1, 0.9))
    for grads in make_gradients(2):
        feed(wrapped, grads, weights)
        bare.apply(grads, twins)
        bare.momentum = wrapped.momentum = 0.0
    assert_close(weights, twins)
