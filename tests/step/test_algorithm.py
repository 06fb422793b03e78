"""Rules 1 and 2: the weights follow bare `opt`, and a skipped step changes nothing."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import kerasmp
from kerasmp.backend import hardware
from kerasmp.step import fused
from tests.helpers import (
    HAS_MUON,
    assert_close,
    assert_same,
    feed,
    make_gradients,
    make_variables,
    values,
)

O = keras.optimizers  # noqa: E741
NAMES = "SGD RMSprop Adam AdamW Adadelta Adagrad Adamax Adafactor Nadam Ftrl Lion Lamb"
BUILT_IN = [getattr(O, n) for n in [*NAMES.split(), "ScheduleFreeAdamW"] if hasattr(O, n)]
BUILT_IN += [O.Muon] if HAS_MUON else []
CLIPPING = [{}, {"clipnorm": 2.0}, {"global_clipnorm": 3.0}, {"clipvalue": 0.5}]


def compare(make, steps=None, variables=make_variables, tolerance=2e-6, **options):
    ours, theirs = variables(), variables()
    wrapped, bare = kerasmp.wrap(make(), **options), make()
    start = values(ours)
    for grads in steps or make_gradients(4):
        feed(wrapped, grads, ours)
        bare.apply_gradients(zip(grads, theirs, strict=True))
    assert not np.array_equal(start[0], ours[0].numpy())
    assert_close(ours, theirs, tolerance)
    assert_close(wrapped.inner_optimizer.variables, bare.variables, 2e-5)
    return wrapped


@pytest.mark.parametrize("clipping", CLIPPING, ids=str)
@pytest.mark.parametrize("cls", BUILT_IN, ids=lambda cls: cls.__name__)
def test_every_built_in_optimizer_follows_its_bare_self(cls, clipping):
    compare(lambda: cls(learning_rate=0.01, **clipping), jit_compile=False)


@pytest.mark.parametrize("jit_compile", ["auto", True, False])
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
def test_options_hold_however_the_step_is_run(make, jit_compile):
    compare(make, jit_compile=jit_compile)


@pytest.mark.parametrize(
    ("shapes", "programs"),
    # As a whole; or a batch for each of the two shapes that repeat.
    [
        ([(300, 300)] * 12 + [(400, 200)], int(hardware.XLA_UPDATES_IN_PLACE)),
        ([(3, 2), (5,)] * 17 + [(n,) for n in range(6, 40)], 2),
    ],
)
@pytest.mark.parametrize(
    ("cls", "clipping"),
    [(O.AdamW, "clipnorm"), (lambda **options: O.SGD(momentum=0.5, **options), "global_clipnorm")],
)
def test_compiled_steps_follow_keras(cls, clipping, shapes, programs):
    def make():
        optimizer = cls(learning_rate=0.01, weight_decay=0.1, **{clipping: 1.0})
        optimizer.exclude_from_weight_decay(var_names=[r"^w0\b"])
        return optimizer

    steps = make_gradients(2, shapes)
    wrapped = compare(make, steps, lambda: make_variables(shapes))
    graph = (
        tf.function(lambda: wrapped.apply(steps[0])).get_concrete_function().graph.as_graph_def()
    )
    nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
    assert sum(node.attr["_XlaMustCompile"].b for node in nodes) == programs


def test_xla_is_trusted_to_update_in_place_exactly_where_it_does():
    weights, optimizer = make_variables([(300, 300)]), kerasmp.wrap("adam")
    optimizer.build(weights)
    step = tf.function(lambda grad: optimizer.apply([grad], scaled=False), jit_compile=True)
    program = step.experimental_get_compiler_ir(tf.ones((300, 300)))(stage="optimized_hlo")
    copies = re.findall(r"= f32\[300,300\]\S* copy\(", program)
    assert (not copies) == hardware.XLA_UPDATES_IN_PLACE


class Halved(O.Adam):
    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient, variable, learning_rate / 2)


class Centered(O.SGD):
    def apply(self, grads, trainable_variables=None):
        super().apply([g - tf.reduce_mean(g) + 1 for g in grads], trainable_variables)


class Shifted(O.SGD):
    def apply_gradients(self, pairs):
        return super().apply_gradients([(g + 1, v) for g, v in pairs])


class OwnClipping(O.SGD):
    def _clip_gradients(self, grads):
        return [tf.tanh(g) for g in grads]


@pytest.mark.parametrize("cls", [Halved, Centered, Shifted, OwnClipping])
def test_a_users_subclass_keeps_its_meaning(cls):
    compare(lambda: cls(0.1, global_clipnorm=1.0))


def test_the_fused_path_steps_aside_for_what_it_does_not_cover():
    weights, replaced = make_variables(), O.Adam()
    replaced.update_step = lambda *_: None
    assert all(fused.covers(o, weights) for o in (O.Adam(), O.AdamW(), O.SGD(momentum=0.9)))
    for other in (Halved(), replaced, O.Adam(amsgrad=True), O.Adam(beta_2=0.99999)):
        assert not fused.covers(other, weights)
    compare(O.Adam, variables=lambda: make_variables(dtype="float64"))


@pytest.mark.skipif(not hasattr(O, "MultiOptimizer"), reason="This Keras has no MultiOptimizer.")
def test_a_multi_optimizer_follows_its_bare_self():
    parts = lambda: (O.SGD(0.1, use_ema=True), {"w0": O.Adam(0.1, clipnorm=1.0)})  # noqa: E731
    compare(lambda: O.MultiOptimizer(O.OptimizerMap(*parts())))


@pytest.mark.parametrize("cls", [O.AdamW, O.Lion])
def test_constraints_decay_exclusions_and_plain_tf_variables(cls):
    def variables():
        first, *rest = values(make_variables())
        constrained = tf.Variable(first, name="a", constraint=keras.constraints.NonNeg())
        return [constrained, *(tf.Variable(value, name="bias") for value in rest)]

    def make():
        optimizer = cls(0.01, weight_decay=0.9)
        optimizer.exclude_from_weight_decay(var_names=["bias"])
        return optimizer

    compare(make, variables=variables)


def sparse(rows, shape=(6, 4), seed=0):
    entries = np.random.default_rng(seed).normal(size=(len(rows), *shape[1:])).astype("float32")
    return tf.IndexedSlices(tf.constant(entries), tf.constant(rows), tf.constant(tuple(shape)))


@pytest.mark.parametrize("clipping", CLIPPING, ids=str)
@pytest.mark.parametrize("cls", [O.SGD, O.Adam, O.Adagrad])
def test_sparse_gradients_follow_bare(cls, clipping):
    rows = [4, 1, 3] if any("norm" in key for key in clipping) else [4, 1, 4]
    steps = [[sparse(rows, seed=i), *dense[1:]] for i, dense in enumerate(make_gradients(3))]
    compare(lambda: cls(0.1, **clipping), steps, jit_compile=False)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_repeated_rows_are_summed_before_the_norm(jit_compile):
    grad, weights = sparse([5, 2, 5, 0, 2]), make_variables([(6, 4)])
    dense, start = tf.convert_to_tensor(grad).numpy(), values(weights)[0]
    optimizer = kerasmp.wrap(O.SGD(1.0, global_clipnorm=0.5), jit_compile=jit_compile)
    feed(optimizer, [grad], weights)
    norm = np.linalg.norm(dense)
    assert_close([optimizer.scaler.grad_norm, *weights], [norm, start - dense * 0.5 / norm])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_sparse_step_makes_nothing_of_the_tables_size(dtype):
    table = keras.Variable("zeros", (1_000_000, 4), dtype)
    optimizer = kerasmp.wrap(
        O.SGD(1.0, global_clipnorm=1.0), loss_scale="logmax", on_nonfinite="zero"
    )
    optimizer.build([table])
    step = tf.function(lambda: feed(optimizer, [sparse([7, 9], table.shape)], [table]))
    graph = step.get_concrete_function().graph.as_graph_def(add_shapes=True)
    nodes = [*graph.node, *(n for f in graph.library.function for n in f.node_def)]
    shapes = [s for node in nodes for s in node.attr["_output_shapes"].list.shape]
    assert any([d.size for d in shape.dim] == [2, 4] for shape in shapes)
    assert not any(d.size == 1_000_000 for shape in shapes for d in shape.dim)
    step()
    assert list(np.flatnonzero(table.numpy().any(1))) == [7, 9]


def test_a_missing_gradient_is_left_out_with_kerass_warning():
    steps = [[a, None, c] for a, _, c in make_gradients(2)]
    with pytest.warns(UserWarning, match="Gradients do not exist"):
        compare(lambda: O.AdamW(0.1), steps)
    with pytest.raises(ValueError, match="No gradients provided"):
        feed(kerasmp.wrap("sgd"), [None], make_variables([(2,)]))


@pytest.mark.parametrize("steps", [None, 2])
def test_float8_statistics_are_neither_unscaled_nor_clipped(steps):
    weight, statistic = make_variables([(1,), (1,)])
    statistic.overwrite_with_gradient = True
    inner = O.SGD(1.0, global_clipnorm=1.0, gradient_accumulation_steps=steps)
    optimizer, start = kerasmp.wrap(inner, loss_scale=8), weight.numpy()
    optimizer.scale_loss(1.0)
    for amax in [500.0, 300.0][: steps or 1]:
        optimizer.apply([tf.constant([4.0]), tf.constant([amax])], [weight, statistic])
    assert_close([weight, statistic], [start - 0.5, [500.0]])


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("size", [1e25, 3e38])
def test_a_gradient_whose_square_overflows_is_still_finite(size, jit_compile):
    weight = keras.Variable([0.0, 0.0])
    inner = O.SGD(1.0, global_clipnorm=1e4)
    optimizer = kerasmp.wrap(inner, loss_scale=4, jit_compile=jit_compile)
    optimizer.scale_loss(1.0)
    optimizer.apply([tf.constant([size, -size])], [weight])
    assert float(optimizer.scaler.grad_norm) == pytest.approx(size / 4 * 2**0.5)
    assert_close([weight], [np.array([-1e4, 1e4]) / 2**0.5])


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("cls", [O.AdamW, O.Nadam])
def test_a_skipped_step_changes_nothing_but_the_scaler(cls, bad):
    weights, (first, second) = make_variables(dtype="float16"), make_gradients(2)
    optimizer = kerasmp.wrap(cls(0.1, use_ema=True, clipvalue=1.0), jit_compile=False)
    feed(optimizer, first, weights)
    watched = [*weights, *map(optimizer.master, weights), *optimizer.inner_optimizer.variables]
    before = values(watched)
    feed(optimizer, [*second[:2], tf.tensor_scatter_nd_add(second[2], [[1, 1, 1]], [bad])], weights)
    assert_same(watched, before)
    assert (float(optimizer.scaler.scale), int(optimizer.scaler.skipped_steps)) == (2**14, 1)


@pytest.mark.parametrize("steps", [None, 2])
@pytest.mark.parametrize(
    ("mode", "repaired"),
    [("zero", [0, 0, 0, 8, 1e6]), ("saturate", [65504, -65504, 0, 8, 65504])],
)
def test_repaired_gradients_are_measured_clipped_and_applied(mode, repaired, steps):
    weight = keras.Variable("zeros", (5,))
    inner = O.SGD(1.0, global_clipnorm=2.0, gradient_accumulation_steps=steps)
    optimizer = kerasmp.wrap(inner, loss_scale=kerasmp.DynamicScaler(8), on_nonfinite=mode)
    optimizer.scale_loss(1.0)
    optimizer.apply([tf.constant([np.inf, -np.inf, np.nan, 8, 1e6])], [weight])
    optimizer.flush()
    true, scaler = np.array(repaired) / 8, optimizer.scaler
    assert_close(
        [scaler.grad_norm, weight], [np.linalg.norm(true), -2 * true / np.linalg.norm(true)]
    )
    assert (float(scaler.scale), int(scaler.skipped_steps)) == (4, 0)


@pytest.mark.parametrize("seed", range(24))
def test_any_combination_follows_a_float32_reference(seed):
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
    theirs = [keras.Variable(tf.cast(v, "float32")) for v in ours]
    bare = cls(**options)
    wrapped = kerasmp.wrap(
        cls(**options, use_ema=ema, ema_momentum=0.6),
        policy=policy,
        jit_compile=pick("auto", False),
    )
    wrapped.build(ours)
    is_sparse, average = pick(False, True), None
    for step, grads in enumerate(make_gradients(14, seed=seed)):
        if is_sparse:
            grads[0] = sparse(rng.permutation(6)[:3].tolist(), seed=step)
        if rng.random() < 0.25:
            watched = [*ours, *map(wrapped.master, ours), *wrapped.inner_optimizer.variables]
            before = values(watched)
            feed(wrapped, [grads[0], grads[1] * pick(np.inf, np.nan), grads[2]], ours)
            assert_same(watched, before)
            continue
        updates = int(bare.iterations.numpy())
        feed(wrapped, grads, ours)
        bare.apply([tf.convert_to_tensor(g) if window else g for g in grads], theirs)
        if bare.iterations.numpy() > updates:
            now = values(theirs)
            average = [0.6 * a + 0.4 * w for a, w in zip(average or now, now, strict=True)]
    assert wrapped.iterations.numpy() == bare.iterations.numpy() > 1
    assert_close(map(wrapped.master, ours), theirs, 1e-5)
    assert_same(ours, [tf.cast(wrapped.master(v), v.dtype) for v in ours])
    if ema:
        with wrapped.ema_weights():
            assert_close(map(wrapped.master, ours), average, 1e-5)
