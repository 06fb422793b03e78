"""What only TensorFlow has: sparse gradients, its own variables, graphs and XLA."""

import functools
import gc
import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import kerasmp
from kerasmp.backend.tensorflow import private, programs
from tests.helpers import (
    assert_close,
    assert_same,
    feed,
    fit,
    make_gradients,
    make_variables,
    mlp,
    python,
    regression,
    values,
    with_xla,
)
from tests.helpers import sparse_gradient as sparse
from tests.step.references import CLIPPING, O, compare, descend

SGD = O.SGD


def test_rows_set_from_outside_survive_a_sparse_step(form):
    table, optimizer = keras.Variable("zeros", (3, 1), "float16"), kerasmp.wrap(SGD(1.0))
    optimizer.build([table])
    table.assign([[5.0], [6.0], [7.0]])
    feed(optimizer, [tf.IndexedSlices(tf.ones((2, 1)), tf.constant([1, 1]))], [table])
    assert_same([table, optimizer.master(table)], [[[5], [4], [7]]] * 2)


@pytest.mark.parametrize(
    ("cls", "clipping", "batches"),
    [(O.AdamW, "clipnorm", 4), (lambda **o: O.SGD(momentum=0.5, **o), "global_clipnorm", 0)],
)
def test_compiled_steps_follow_keras(cls, clipping, batches):
    shapes = [(3, 2)] * 97 + [(5,)] * 13  # Batches for a shape that makes up much of the work.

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
    assert sum(node.attr["_XlaMustCompile"].b for node in nodes) == batches


def test_xla_is_trusted_to_update_in_place_exactly_where_it_does():
    weights, optimizer = make_variables([(300, 300)]), kerasmp.wrap("adam")
    optimizer.build(weights)
    step = tf.function(lambda grad: optimizer.apply([grad], scaled=False), jit_compile=True)
    program = step.experimental_get_compiler_ir(tf.ones((300, 300)))(stage="optimized_hlo")
    copies = re.findall(r"= f32\[300,300\]\S* copy\(", program)
    assert (not copies) == programs.CPU_BRANCHES_UPDATE_IN_PLACE


@pytest.mark.parametrize("cls", [O.AdamW, O.Lion])
def test_constraints_decay_exclusions_and_plain_tf_variables(form, cls):
    def variables():
        first, *rest = values(make_variables())
        constrained = tf.Variable(first, name="a", constraint=keras.constraints.NonNeg())
        return [constrained, *(tf.Variable(value, name="bias") for value in rest)]

    def make():
        optimizer = cls(0.01, weight_decay=0.9)
        optimizer.exclude_from_weight_decay(var_names=["bias"])
        return optimizer

    compare(make, variables=variables)


@pytest.mark.parametrize("clipping", CLIPPING, ids=str)
@pytest.mark.parametrize("cls", [O.SGD, O.Adam, O.Adagrad])
def test_sparse_gradients_follow_bare(form, cls, clipping):
    rows = [4, 1, 3] if any("norm" in key for key in clipping) else [4, 1, 4]
    steps = [[sparse(rows, seed=i), *dense[1:]] for i, dense in enumerate(make_gradients(3))]
    compare(lambda: cls(0.1, **clipping), steps, jit_compile=False)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_repeated_rows_are_summed_before_the_norm(form, jit_compile):
    grad, weights = sparse([5, 2, 5, 0, 2]), make_variables([(6, 4)])
    dense, start = tf.convert_to_tensor(grad).numpy(), values(weights)[0]
    optimizer = kerasmp.wrap(O.SGD(1.0, global_clipnorm=0.5), jit_compile=jit_compile)
    feed(optimizer, [grad], weights)
    norm = np.linalg.norm(dense)
    assert_close([optimizer.scaler.grad_norm, *weights], [norm, start - dense * 0.5 / norm])


@pytest.mark.parametrize("cls", [O.AdamW, functools.partial(O.SGD, momentum=0.9)])
def test_under_xla_repeated_rows_follow_bare_and_are_not_compared_in_pairs(form, cls):
    rows = np.random.default_rng(0).integers(5, size=77)
    (ours, theirs), grad = (make_variables([(6, 4)]) for _ in range(2)), sparse(rows)
    wrapped, bare = kerasmp.wrap(cls(0.1, clipvalue=0.5)), cls(0.1, clipvalue=0.5)
    wrapped.build(ours)
    step = with_xla(lambda rows, x: feed(wrapped, [tf.IndexedSlices(x, rows)], ours))
    for factor in (1.0, np.nan, 1.0):
        step(grad.indices, grad.values * factor)
    for _ in range(2):
        clipped = tf.clip_by_value(grad.values, -0.5, 0.5)
        bare.apply([tf.IndexedSlices(clipped, grad.indices, grad.dense_shape)], theirs)
    norm = np.linalg.norm(tf.convert_to_tensor(grad))
    assert_close([*ours, wrapped.scaler.grad_norm], [*theirs, norm], 1e-5)
    assert "77,77" not in step.experimental_get_compiler_ir(grad.indices, grad.values)("hlo")


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_sparse_step_makes_nothing_of_the_tables_size(form, dtype):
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


@pytest.mark.parametrize("name", ["compact_adam", "hybrid_adafactor"])
def test_sparse_and_zero_gradients_act_as_their_dense_selves(name):
    rows = tf.IndexedSlices(1e6 * tf.ones((3, 64)), tf.constant([2, 5, 2]), tf.constant([128, 64]))
    results = []
    for grad in (rows, tf.convert_to_tensor(rows)):
        weights, optimizer = make_variables([(128, 64)]), kerasmp.get_optimizer(name)
        for step in (tf.zeros((128, 64)), grad, grad):
            optimizer.apply([step], weights)
        results.append(weights)
    assert_same(*results)


@pytest.mark.parametrize("compile_", [lambda f: f, tf.function])
def test_a_keras_2_loop_is_never_unscaled_twice(compile_):
    weight, optimizer = tf.Variable(0.0), kerasmp.wrap(SGD(1.0))

    @compile_
    def gradients():
        with tf.GradientTape() as tape:
            loss = optimizer.get_scaled_loss(3 * weight)
        return optimizer.get_unscaled_gradients(tape.gradient(loss, [weight]))

    apply = compile_(lambda grads: optimizer.apply_gradients([(grads[0], weight)]))
    assert [int(apply(gradients())) for _ in range(2)] == [1, 2]
    assert int(descend(optimizer, weight)) == 3
    assert (float(weight), float(optimizer.loss_scale)) == (-7, 2**15)


def test_the_bad_loss_flag_crosses_tf_functions():
    weight, optimizer = keras.Variable([1.0]), kerasmp.wrap("sgd")
    scale = tf.function(optimizer.scale_loss)
    apply = tf.function(lambda g: optimizer.apply(g, [weight]))
    for loss, expected in [(np.nan, 2**15), (1.0, 2**14), (np.inf, 2**14)]:
        scale(tf.constant(loss))
        apply([tf.constant([np.nan])])
        assert float(optimizer.scaler.scale) == expected


@pytest.mark.parametrize("cls", [O.SGD, functools.partial(O.SGD, momentum=0.9), O.AdamW, O.Adagrad])
@pytest.mark.parametrize("window", [None, 2])
def test_a_bad_sparse_step_changes_nothing(form, cls, window):
    (table,) = make_variables([(6, 4)], "float16")
    optimizer = kerasmp.wrap(cls(0.1, gradient_accumulation_steps=window), jit_compile=False)
    feed(optimizer, [sparse([1, 3])], [table])
    watched = [table, optimizer.master(table), *optimizer.inner_optimizer.variables]
    before = values(watched)
    feed(
        optimizer, [tf.IndexedSlices(tf.fill((2, 4), np.nan), tf.constant([3, 5]), (6, 4))], [table]
    )
    assert_same(watched, before)


@pytest.mark.parametrize("jit_compile", ["auto", False])
@pytest.mark.parametrize(
    "grad",
    [
        lambda: tf.IndexedSlices(np.ones((2, 2), "float32"), (0, 2), (3, 2)),
        lambda: tf.IndexedSlices(tf.ones((2, 2), "float16"), np.int64([0, 2])),
        lambda: tf.sparse.from_dense([[1.0, 1], [0, 0], [1, 1]]),
        lambda: tf.Variable([[1.0, 1], [0, 0], [1, 1]]),
    ],
)
def test_any_form_of_gradient_is_taken(grad, jit_compile):
    weight = tf.Variable(tf.ones((3, 2)))
    optimizer = kerasmp.wrap(SGD(1.0), jit_compile=jit_compile)
    optimizer.apply([grad()], [weight], scaled=False)
    assert_same([weight], [[[0, 0], [1, 1], [0, 0]]])


def test_a_gradient_of_unknown_shape_is_taken():
    weight, optimizer = tf.Variable([1.0, 2.0]), kerasmp.wrap(SGD(1.0), loss_scale="logmax")
    step = lambda grad: optimizer.apply([grad], [weight], scaled=False)  # noqa: E731
    tf.function(step, input_signature=[tf.TensorSpec(None)], autograph=False)(tf.ones(2))
    assert_same([weight], [[0, 1]])


@pytest.mark.parametrize(
    "options", [{"clipvalue": 0.5}, {"use_ema": True}, {"gradient_accumulation_steps": 2}]
)
def test_float64_variables_keep_their_digits(form, options):
    variables = lambda: [keras.Variable(v, dtype="float64") for v in values(make_variables())]  # noqa: E731
    steps = [[tf.cast(grad, "float64") for grad in grads] for grads in make_gradients(4)]
    ours, theirs = variables(), variables()
    wrapped, bare = kerasmp.wrap(SGD(2.0**-40, **options)), SGD(2.0**-40, **options)
    for grads in steps:
        wrapped.apply(grads, ours, scaled=False)
        bare.apply(grads, theirs)
    assert_close(ours, theirs, 1e-14)


def test_a_16_bit_tf_variable_gets_a_master():
    weight, optimizer = tf.Variable([1.0], dtype="float16"), kerasmp.wrap(SGD(2.0**-20))
    feed(optimizer, [tf.ones(1)], [weight])
    assert_same([optimizer.master(weight), weight], [[1 - 2.0**-20], [1]])


def test_a_subclasss_own_tf_variable_keeps_its_value_in_a_skipped_step(form):
    class Counting(SGD):
        def update_step(self, gradient, variable, learning_rate):
            tf.debugging.check_numerics(gradient, "The rule was shown a bad gradient")
            self.total.assign_add(1 + tf.reduce_sum(gradient))

    inner, weight = Counting(), keras.Variable([0.0])
    inner.total, optimizer = tf.Variable(0.0), kerasmp.wrap(inner)
    for grad in (2.0, np.nan):
        feed(optimizer, [tf.constant([grad])], [weight])
    assert float(inner.total) == 3


def nodes_of(function, *args):
    graph = tf.function(function, autograph=False).get_concrete_function(*args).graph.as_graph_def()
    return [*graph.node, *(node for f in graph.library.function for node in f.node_def)]


@pytest.mark.parametrize(
    ("make", "options", "branches"),
    [
        (lambda: O.AdamW(global_clipnorm=1.0, use_ema=True, ema_overwrite_frequency=3), {}, 0),
        (lambda: O.Lion(clipnorm=1.0), {"loss_scale": "logmax", "on_nonfinite": "saturate"}, 0),
        (lambda: kerasmp.CompactAdam(gradient_accumulation_steps=2), {"loss_scale": 8}, 1),
    ],
)
def test_the_accelerator_form_has_no_branch_but_the_windows_and_no_float64(
    selecting, make, options, branches
):
    kerasmp.set_global_policy("float16")
    model, found = mlp(kerasmp.wrap(make(), **options), norm=True, metrics=["mae"]), []
    model.layers[0].kernel.constraint = keras.constraints.NonNeg()

    def make_train_function(force=False):
        step = model.train_step  # With the callbacks' wrappers.
        model.train_function = lambda batches: found.extend(nodes_of(step, next(batches))) or {}

    model.make_train_function = make_train_function
    fit(model, *regression(8), kerasmp.LossScaleLogger(param_norm=True), kerasmp.NumericsGuard())
    assert sum(node.op.endswith(("If", "While", "Case")) for node in found) == branches
    assert sum(node.op == "AssignVariableOp" for node in found) > 20
    assert not [n.name for n in found if any(a.type == tf.float64 for a in n.attr.values())]


@pytest.mark.parametrize("cls", [O.AdamW, functools.partial(O.SGD, momentum=0.9)])
def test_the_accelerator_form_holds_batches_and_xla_still_in_a_bad_step(selecting, cls):
    for jit_compile, shapes in [("auto", [(3, 2)] * 96), (True, [(3, 2)])]:
        steps, weights = make_gradients(2, shapes), make_variables(shapes)
        optimizer = kerasmp.wrap(cls(0.1, weight_decay=0.1), jit_compile=jit_compile)
        feed(optimizer, steps[0], weights)
        before = values([*weights, *optimizer.inner_optimizer.variables])
        feed(optimizer, [grad * np.inf for grad in steps[1]], weights)
        assert_same([*weights, *optimizer.inner_optimizer.variables], before)


@pytest.mark.parametrize("jit_compile", ["auto", False])
def test_xla_can_be_kept_out_of_a_step_on_large_16_bit_weights(jit_compile):
    weight = keras.Variable("ones", (256, 256), dtype="bfloat16")
    optimizer = kerasmp.wrap(SGD(1.0), master_weights=False, jit_compile=jit_compile)
    optimizer.build([weight])
    optimizer._log.wants_param_norm = True
    nodes = nodes_of(lambda grad: optimizer.apply([grad], scaled=False), weight.value * 1)
    assert any("_XlaMustCompile" in node.attr for node in nodes) == bool(jit_compile)


def test_a_branch_on_a_cpu_stays_one_op():
    nodes = nodes_of(lambda x: programs.branch(x > 0, lambda: -x, x), tf.TensorSpec(()))
    assert [n.attr["_lower_using_switch_merge"].b for n in nodes if n.op.endswith("If")] == [False]


@pytest.mark.parametrize("xla", [False, True])
def test_xla_is_recognised(xla):
    assert bool(tf.function(lambda: tf.constant(private.inside_xla()), jit_compile=xla)()) == xla


def test_a_program_outlives_the_model_that_it_was_first_made_for():
    shapes = [(2,)] * 96
    for rate in (1.0, 2.0):
        weights = [keras.Variable("zeros", s) for s in shapes]
        optimizer = kerasmp.wrap(O.Adam(rate, epsilon=0))
        optimizer.apply([tf.ones(2)] * 96, weights, scaled=False)
        assert_close(weights, [[-rate] * 2] * 96, 1e-4)
        del weights, optimizer
        gc.collect()


@pytest.mark.process
@pytest.mark.slow_on("tensorflow")
def test_a_search_over_models_and_settings_does_not_leak():
    program = """
import gc, keras, numpy as np, psutil, kerasmp
def megabytes_after(widths):
    for width in widths:
        keras.backend.clear_session()
        hidden = [keras.layers.Dense(4) for _ in range(3)]
        model = keras.Sequential([keras.Input((4,)), *hidden, keras.layers.Dense(width)])
        adam = keras.optimizers.AdamW(1e-3 / width, beta_1=0.9 - width / 100, clipvalue=width)
        model.compile(kerasmp.wrap(adam), "mse")
        model.fit(np.ones((8, 4)), np.ones((8, 1)), verbose=0)
        gc.collect()
    return psutil.Process().memory_info().rss / 2**20
before = megabytes_after(range(5, 9))
print(megabytes_after(range(9, 17)) - before)
"""
    assert float(python("-c", program).stdout) < 16  # A program for each model would take 64.


def test_a_gpus_memory_is_read_under_the_configuration_of_the_process(monkeypatch):
    """The tests have configured two CPUs. They stand in for the GPUs that a user has chosen."""
    own = private.device_lib.list_local_devices

    def as_gpus(*config):
        found = own(*config)
        for number, device in enumerate(found):
            device.device_type, device.memory_limit = "GPU", 100 + number
        return found

    monkeypatch.setattr(private.device_lib, "list_local_devices", as_gpus)
    assert private.gpu_bytes(1) == 101
