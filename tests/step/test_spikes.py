import keras
import numpy as np
import pytest

import kerasmp
from tests.helpers import assert_same, compiled_feed, make_variables, tensor


def run(norms, optimizer=None, **options):
    """The history of steps whose gradients have these norms."""
    optimizer = optimizer or kerasmp.wrap(
        keras.optimizers.SGD(1e-6, **options), loss_scale="dynamic", skip_spikes=6
    )
    variables = make_variables([(1,)])
    logger = kerasmp.LossScaleLogger(scaler=optimizer.scaler)
    step = compiled_feed(optimizer, variables)
    for norm in norms:
        step([tensor([norm])])
    return logger.history, optimizer, variables


def scatter(count, deviation=0.5):
    return np.exp(np.random.default_rng(0).normal(0, deviation, count))


def test_spikes_are_skipped_as_if_they_had_never_come_and_the_scale_stays(form):
    norms, places = scatter(150), [30, 31, 32, 90, 149]
    norms[places] *= 1000
    norms[60] = np.inf
    history, optimizer, weights = run(norms, momentum=0.9)
    assert np.flatnonzero(history["spike"]).tolist() == places
    assert np.flatnonzero(history["skipped"]).tolist() == sorted([*places, 60])
    np.testing.assert_allclose(history["grad_norm"][places], norms[places], rtol=1e-5)
    _, clean, expected = run(np.delete(norms, places), momentum=0.9)
    assert_same([*weights, *optimizer.variables[:2]], [*expected, *clean.variables[:2]])


def test_a_lasting_rise_is_accepted_and_a_fall_hides_no_spike():
    norms = scatter(200) * np.repeat([1, 1e4, 1e-2, 1e-2], 50)
    norms[140] *= 1000
    assert np.flatnonzero(run(norms)[0]["spike"]).tolist() == [*range(50, 60), 140]


def test_under_accumulation_the_window_is_judged():
    norms = scatter(60)
    norms[50] *= 2000
    history, optimizer, _ = run(norms, gradient_accumulation_steps=2)
    assert (np.flatnonzero(history["spike"]).tolist(), int(optimizer.iterations)) == ([51], 29)


def test_the_statistics_are_saved():
    optimizer, store = run(scatter(30))[1], {}
    optimizer.save_own_variables(store)
    loaded = keras.optimizers.deserialize(keras.optimizers.serialize(optimizer))
    loaded.load_own_variables(store)
    assert run([1.0, 1000.0], loaded)[0]["spike"].tolist() == [False, True]


@pytest.mark.parametrize("value", [0, -1, True, "6", float("nan")])
def test_a_bad_threshold(value):
    with pytest.raises(ValueError, match="`skip_spikes` must be"):
        kerasmp.wrap("sgd", skip_spikes=value)
