import copy
import math
import pickle

import keras
import numpy as np
import pytest
from keras import ops

import kerasmp
from tests.helpers import BACKEND, compiled, tensor, with_xla


class Run:
    """A one-weight model, stepped with chosen true gradients."""

    def __init__(self, scaler, optimizer=None, **options):
        self.weight = keras.Variable([1.0])
        self.optimizer = optimizer or kerasmp.wrap(
            keras.optimizers.SGD(1e-3, **options), loss_scale=scaler
        )

        def step(row):
            grad, loss, hidden = ops.unstack(row, 3)
            self.optimizer.scale_loss(loss)
            scale = ops.convert_to_tensor(self.optimizer.dynamic_scale)
            # `hidden` times larger, an activation's gradient passes through float16 on the way.
            overflows = ops.abs(grad) * hidden * scale > 65504
            self._apply([ops.where(overflows, np.inf, grad * scale)[None]])

        self._step = compiled(step, self.optimizer, [self.weight])

    def _apply(self, grads):
        if BACKEND != "jax":
            return self.optimizer.apply(grads, [self.weight])
        state = self.optimizer.variables
        results = self.optimizer.stateless_apply(
            [v.value for v in state], grads, [self.weight.value]
        )
        for variable, value in zip([self.weight, *state], keras.tree.flatten(results), strict=True):
            variable.assign(value)

    def scales(self, grads, losses=1.0, hidden=0.0):
        scales = []
        for row in np.stack(np.broadcast_arrays(grads, losses, hidden), 1):
            self._step(tensor(row))
            scales.append(float(self.optimizer.dynamic_scale.numpy()))
        return np.array(scales)


def test_without_recovery_the_scales_are_stock_keras_step_for_step():
    grads = np.where(np.random.default_rng(0).random(400) < 0.12, np.inf, 1.0)
    stock = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1e-3), 2.0**8, 5)
    expected = Run(None, stock).scales(grads)
    ours = Run(kerasmp.DynamicScaler(2**8, growth_steps=5, recovery_steps=None)).scales(grads)
    assert len(set(expected)) > 5
    np.testing.assert_array_equal(ours, expected)


def test_200_nan_steps_leave_the_weights_and_300_clean_ones_bring_the_scale_back():
    run = Run("dynamic")
    run.scales([1.0])
    before = run.weight.numpy()
    assert run.scales([np.nan] * 200)[-1] == 2**-14
    assert run.weight.numpy() == before
    assert int(run.optimizer.scaler.consecutive_skips) == 200
    assert math.isnan(float(run.optimizer.scaler.grad_norm))
    assert run.scales([1.0] * 300)[-1] >= 2**14
    scaler = run.optimizer.scaler
    assert [int(scaler.steps), int(scaler.skipped_steps), int(scaler.consecutive_skips)] == [
        501,
        200,
        0,
    ]


def test_a_nan_loss_is_not_the_scales_fault():
    bad = np.where(np.arange(500) % 50 == 49, np.nan, 1.0)
    run = Run("dynamic")
    assert set(run.scales(bad, losses=bad)) == {2**15}
    assert int(run.optimizer.step_counter.numpy()) == 490


def test_a_nan_loss_with_finite_gradients_is_applied_and_forgotten():
    run = Run("dynamic")
    assert list(run.scales([1.0, np.inf], losses=[np.nan, 1.0])) == [2**15, 2**14]
    assert run.weight.numpy() == pytest.approx(0.999)


def test_a_rare_overflow_does_not_keep_the_scale_sinking():
    grads = np.where(np.arange(1000) % 50 == 49, np.inf, 1.0)
    assert Run("dynamic").scales(grads).min() == 2**13


def test_the_target_is_forgotten_when_the_gradients_have_really_grown():
    run = Run("dynamic")
    run.scales([1.0], hidden=1)
    assert run.scales([64.0] * 200, hidden=1)[-1] == 512
    # Six halvings, and two quick growths that failed.
    assert int(run.optimizer.scaler.skipped_steps) == 8


def test_hysteresis_and_bounds(form):
    scaler = kerasmp.DynamicScaler(16, growth_steps=1, hysteresis=2, min_scale=8, max_scale=32)
    grads = [np.inf, 1, 1, np.inf, np.inf, np.inf, np.inf]
    assert list(Run(scaler).scales(grads)) == [16, 32, 32, 32, 16, 8, 8]


def test_a_static_scale_skips_but_never_moves(form):
    run = Run(128)
    assert set(run.scales([1.0, np.inf, 1.0])) == {128}
    assert run.weight.numpy() == pytest.approx(0.998)


def test_logmax_follows_its_formula_and_ignores_clipping_and_zeros(form):
    rng = np.random.default_rng(0)
    grads = np.exp2(rng.normal(-3, 1.5, 400) + np.linspace(0, 6, 400)) * (rng.random(400) > 0.1)
    grads[0] = 0
    expected, sums, n, scale = [], np.zeros(3), 0, 2.0**15
    decays = np.array([0.99, 0.999, 0.999])
    for grad in grads:
        if grad:
            x, n = np.log2(grad), n + 1
            sums = decays * sums + (1 - decays) * [x, x, x * x]
            mean, slow, square = sums / (1 - decays**n)
            scale = 2 ** np.floor(16 - mean - 3.090232 * np.sqrt(max(0, square - slow**2)))
        expected.append(scale)
    np.testing.assert_array_equal(Run("logmax", global_clipnorm=1e-4).scales(grads), expected)


def test_logmax_keeps_an_overflow_out_of_its_statistics():
    scales = Run("logmax").scales([0.3] * 20 + [np.inf] + [0.3] * 1000)
    assert (scales[19], scales[20], scales[-2], scales[-1]) == (2**17, 2**16, 2**16, 2**17)


@pytest.mark.parametrize("hidden", [4, 64])
@pytest.mark.slow_on("jax", "torch")
def test_the_logmax_ceiling_keeps_unseen_overflows_rare(hidden):
    run = Run("logmax")
    run.scales(np.exp2(np.random.default_rng(0).normal(-4, 0.5, 2500)), hidden=hidden)
    assert 0 < int(run.optimizer.scaler.skipped_steps) < 25


@pytest.mark.parametrize("xla", [False, True] if BACKEND != "torch" else [False])
def test_logmax_scales_are_exact_powers_of_two(xla):
    scaler = kerasmp.LogMaxScaler()
    state = {key: ops.array(value) for key, value in scaler.initial_state().items()}

    def scale(max_abs):
        return scaler.next_state(state, kerasmp.Stats(ops.array(True), lambda: max_abs))["scale"]

    for exponent in range(-14, 25):
        max_abs = tensor(0.75 * 2.0 ** (16 - exponent))
        assert float((with_xla(scale) if xla else scale)(max_abs)) == 2.0**exponent


class Inverse(kerasmp.LossScaler):
    def initial_state(self):
        return {"scale": 1}

    def next_state(self, state, stats):
        return {"scale": keras.ops.where(stats.finite, 100 / stats.max_abs, state["scale"] / 4)}

    def get_config(self):
        return {}


def test_a_users_rule_gets_the_unscaled_maximum_and_the_bad_loss_rule(form):
    scales = Run(Inverse()).scales([-2.0, 0.5, np.inf, np.nan], losses=[1, 1, 1, np.nan])
    assert list(scales) == [50, 200, 50, 50]


def test_a_rule_that_drops_a_key_is_refused_at_the_call():
    class Forgetful(Inverse):
        def next_state(self, state, stats):
            return {}

    with pytest.raises(ValueError, match="must return the keys"):
        kerasmp.wrap("sgd", loss_scale=Forgetful())


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
@pytest.mark.parametrize("make", [kerasmp.DynamicScaler, kerasmp.LogMaxScaler, Inverse])
def test_a_copy_of_a_scaler_has_its_values_and_goes_on_by_itself(make, duplicate):
    run = Run(make())
    run.scales([1.0, np.inf, 2.0])
    twin = duplicate(run.optimizer.scaler)
    scale, expected = float(run.optimizer.scaler.scale), run.scales([np.inf, 0.5])
    assert (float(twin.scale), int(twin.steps), float(twin.grad_norm)) == (scale, 3, 2)
    assert list(Run(twin).scales([np.inf, 0.5])) == list(expected)
    assert int(twin.skipped_steps) == int(run.optimizer.scaler.skipped_steps) == 2
