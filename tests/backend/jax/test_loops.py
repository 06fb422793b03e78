"""Loops as JAX's users write them."""

import jax
import keras
import numpy as np
import pytest
from jax import numpy as jnp

import kerasmp
from tests.analysis.faulty import RefusedByXla
from tests.helpers import assert_close, assert_same, fit, mlp, regression, values

O = keras.optimizers  # noqa: E741


def make_step(model, optimizer):
    def scaled_loss(weights, state, x, y):
        loss = jnp.mean(jnp.square(model.stateless_call(weights, [], x)[0] - y))
        with keras.StatelessScope(list(zip(optimizer.variables, state, strict=True))):
            return optimizer.scale_loss(loss)

    def step(carry, batch):
        weights, state = carry
        grads = jax.grad(scaled_loss)(weights, state, *batch)
        return optimizer.stateless_apply(state, grads, weights), None

    optimizer.build(model.trainable_variables)
    carry = [[v.value for v in group] for group in (model.trainable_variables, optimizer.variables)]
    return step, tuple(carry), scaled_loss


def put_back(model, optimizer, carry):
    variables = [*model.trainable_variables, *optimizer.variables]
    for variable, value in zip(variables, [*carry[0], *carry[1]], strict=True):
        variable.assign(value)


@pytest.mark.parametrize("how", ["eager", "jit", "scan"])
def test_a_stateless_loop_follows_fit_and_the_logger_has_its_steps(form, how):
    x, y = regression()
    y[20] = np.nan
    make = lambda: kerasmp.wrap(O.Adam(0.01, global_clipnorm=0.1, use_ema=True))  # noqa: E731
    twin, expected = mlp(make()), kerasmp.LossScaleLogger()
    fit(twin, x, y, expected)
    model, optimizer = mlp(), make()
    step, carry, _ = make_step(model, optimizer)
    logger = kerasmp.LossScaleLogger(scaler=optimizer.scaler)
    batches = (x.reshape(8, 8, 4), y.reshape(8, 8, 1))
    if how == "scan":
        carry, _ = jax.lax.scan(step, carry, batches)
    else:
        run = jax.jit(step, donate_argnums=0) if how == "jit" else step
        for batch in zip(*batches, strict=True):
            carry, _ = run(carry, batch)
    put_back(model, optimizer, carry)
    optimizer.finalize_variable_values(model.trainable_variables)
    assert_close(model.weights, twin.weights)
    for key, column in expected.history.items():
        np.testing.assert_allclose(logger.history[key], column, 1e-5, err_msg=key)
    assert (float(optimizer.scaler.scale), int(optimizer.scaler.skipped_steps)) == (2**15, 1)


def test_stateless_apply_changes_no_variable():
    model, optimizer = mlp(), kerasmp.wrap("adam")
    step, carry, _ = make_step(model, optimizer)
    before = values([*model.weights, *optimizer.variables])
    (weights, _), _ = step(carry, regression(8))
    assert_same([*model.weights, *optimizer.variables], before)
    assert not np.array_equal(weights[0], before[0])
    with pytest.raises(ValueError, match="`optimizer_variables` must have a value for each"):
        optimizer.stateless_apply(carry[1][:-1], carry[0], carry[0])


@pytest.mark.parametrize("jit_gradients", [False, True])
def test_gradients_and_the_update_may_be_compiled_apart_and_then_the_loss_is_unknown(jit_gradients):
    model, twin, optimizer = mlp(), mlp(O.SGD(0.1)), kerasmp.wrap(O.SGD(0.1))
    _, (weights, state), scaled_loss = make_step(model, optimizer)
    logger, (x, y) = kerasmp.LossScaleLogger(scaler=optimizer.scaler), regression(8)
    gradients = jax.jit(jax.grad(scaled_loss)) if jit_gradients else jax.grad(scaled_loss)
    apply = jax.jit(optimizer.stateless_apply)
    for _ in range(3):
        weights, state = apply(state, gradients(weights, state, x, y), weights)
    put_back(model, optimizer, (weights, state))
    fit(twin, x, y, epochs=3)
    assert_close(weights, twin.weights)
    assert np.isnan(logger.history["loss"]).all()


def test_what_a_trace_would_get_wrong_is_refused_with_the_remedy():
    weight, optimizer = keras.Variable([1.0]), kerasmp.wrap("sgd")
    optimizer.build([weight])
    with pytest.raises(ValueError, match="StatelessScope"):
        jax.jit(jax.grad(optimizer.scale_loss))(1.0)
    with pytest.raises(ValueError, match="stateless_apply"):
        jax.jit(lambda grad: optimizer.apply([grad], scaled=False))(jnp.ones(1))
    with pytest.raises(NotImplementedError, match="scaled=False"):
        optimizer.get_unscaled_gradients([jnp.ones(1)])
    assert (weight.numpy(), int(optimizer.scaler.steps)) == (1, 0)
    assert jax.jit(kerasmp.wrap("sgd", loss_scale=4).scale_loss)(1.0) == 4


def test_a_value_that_was_read_outlives_the_next_fit():
    model = mlp(kerasmp.wrap(O.SGD(0.1, use_ema=True)))
    fit(model, *regression())
    steps = model.optimizer.scaler.steps
    fit(model, *regression())  # The weights are copies of the averages now, and both are donated.
    assert (int(steps), int(model.optimizer.scaler.steps)) == (8, 16)


class TwoOptimizers(keras.Model):
    """`fit` carries only one optimizer's state, so the other's travels as non-trainable weights."""

    def __init__(self):
        super().__init__()
        self.a, self.b = (self.add_weight((), initializer="zeros") for _ in range(2))
        self.other = kerasmp.wrap(O.SGD(1.0), loss_scale=8)
        self.other.build([self.b])
        self.other_state = self.other.variables

    def call(self, x):
        return x

    def train_step(self, state, x):
        (a, b), other_state, own_state, metrics = state
        (a,), own_state = self.optimizer.stateless_apply(own_state, [x[0]], [a], scaled=False)
        (b,), other_state = self.other.stateless_apply(other_state, [2 * x[0]], [b], scaled=False)
        return {"x": x[0]}, ([a, b], other_state, own_state, metrics)


def test_two_optimizers_get_a_logger_each():
    model, optimizer = TwoOptimizers(), kerasmp.wrap(O.SGD(1.0), loss_scale=2)
    optimizer.build([model.a])
    model.compile(optimizer)
    first = kerasmp.LossScaleLogger()
    second = kerasmp.LossScaleLogger(scaler=model.other.scaler, prefix="g_")
    logs = fit(
        model, np.float32([1, 2, 3]), None, first, kerasmp.NumericsGuard(), second, batch_size=1
    )
    assert (logs["loss_scale"], logs["g_loss_scale"]) == ([2], [8])
    assert [list(each.history["grad_norm"]) for each in (first, second)] == [[1, 2, 3], [2, 4, 6]]
    assert_same([model.a, model.b], [-6, -12])


@pytest.mark.parametrize(("window", "branches"), [(None, 0), (2, 1)])
def test_the_accelerator_form_has_no_branch_but_the_windows(selecting, window, branches):
    kerasmp.set_global_policy("bfloat16")
    inner = O.Lion(
        clipnorm=1.0, use_ema=True, ema_overwrite_frequency=2, gradient_accumulation_steps=window
    )
    step, carry, _ = make_step(mlp(), kerasmp.wrap(inner, loss_scale="logmax", on_nonfinite="zero"))
    program = jax.jit(step).lower(carry, regression(8)).as_text()
    assert program.count("stablehlo.case") + program.count("stablehlo.while") == branches
    assert "f64" not in program


def test_the_logger_does_not_make_fit_hand_back_its_state_at_every_step():
    model, syncs = mlp(kerasmp.wrap("sgd")), []
    fit(model, *regression(8))
    original = model.optimizer.dynamic_scale._direct_assign
    model.optimizer.dynamic_scale._direct_assign = lambda value: syncs.append(original(value))

    def syncs_over(rows):
        syncs.clear()
        fit(model, *regression(rows), kerasmp.LossScaleLogger(), kerasmp.NumericsGuard())
        return len(syncs)

    assert 0 < syncs_over(512) == syncs_over(16) <= 3


@pytest.mark.slow_on("jax")
def test_a_large_model_whose_step_only_the_compiler_refuses_is_cured():
    kerasmp.set_global_policy("float16")
    ids = keras.Input((4,), dtype="int32")
    x = keras.layers.Embedding(2**17, 8)(ids)
    x = RefusedByXla(name="culprit")(x)
    model = keras.Model(ids, keras.layers.Dense(1)(x))
    model.compile(kerasmp.wrap("sgd"), "mse")
    fit(kerasmp.recompute(model, ["culprit"]), np.ones((8, 4), "int32"), np.ones((8, 4, 1)))
    assert any(path.startswith("culprit") for path in model.optimizer.guard.keep_float32)
    assert int(model.optimizer.iterations) == 1
