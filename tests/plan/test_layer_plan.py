"""A plan is applied whole or not at all."""

import signal

import keras
import pytest

import kerasmp
from kerasmp.backend import backend
from tests.helpers import assert_close, assert_same, fit, mlp, regression, values


def trained(policy):
    model = kerasmp.convert(mlp(kerasmp.wrap(keras.optimizers.Adam(0.01), loss_scale=8)), policy)
    fit(model, *regression(8))
    return model


def at_the_second_weight(monkeypatch, trouble):
    retype, calls = backend.retype, []

    def troubled(*args):
        calls.append(args)
        if len(calls) == 2:
            trouble()
        return retype(*args)

    monkeypatch.setattr(backend, "retype", troubled)


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


@pytest.fixture(autouse=True)
def _ctrl_c_raises():
    """A job in the background starts with that signal ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def raising(error):
    def trouble():
        raise error

    return trouble


@pytest.mark.parametrize(
    ("before", "wanted", "trouble", "after"),
    [
        ("bfloat16", "float32", ctrl_c, "float32"),
        ("mixed_bfloat16", "bfloat16", raising(KeyboardInterrupt()), "bfloat16"),
        ("bfloat16", "float32", raising(MemoryError()), "bfloat16"),
    ],
    ids=["Ctrl-C", "raised inside", "out of memory"],
)
@pytest.mark.slow_on("tensorflow")
def test_trouble_between_two_weights_leaves_one_plan_or_the_other(
    before, wanted, trouble, after, monkeypatch
):
    model, twin = trained(before), kerasmp.convert(trained(before), after)
    at_the_second_weight(monkeypatch, trouble)
    with pytest.raises((KeyboardInterrupt, MemoryError)):
        kerasmp.convert(model, wanted)
    assert [x.dtype_policy.name for x in model.layers] == [x.dtype_policy.name for x in twin.layers]
    assert [w.dtype for w in model.weights] == [w.dtype for w in twin.weights]
    assert_same(model.weights, start := values(twin.weights))
    assert_close(*([fit(each, *regression(16))["loss"]] for each in (model, twin)))
    assert_close(model.weights, twin.weights)
    assert (values(model.weights)[0] != start[0]).any()
