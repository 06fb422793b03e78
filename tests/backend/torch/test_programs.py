"""Large updates as one program of `torch.compile`, and small ones joined, against plain ones."""

import keras
import numpy as np
import pytest
import torch
from torch._inductor import compile_fx

import kerasmp
from kerasmp.backend import backend
from kerasmp.backend.torch import private, programs, sweep
from tests.helpers import (
    assert_close,
    assert_same,
    feed,
    fit,
    make_gradients,
    make_variables,
    mlp,
    numpy,
    regression,
    values,
)

SHAPES = [(256, 256), (301, 227), (70_000,)]
RECIPES = {
    "8 bits": (lambda: kerasmp.CompactAdam(1e-2, bits=8, global_clipnorm=1.0), False),
    "16 bits": (lambda: kerasmp.CompactAdam(1e-2, weight_decay=0.1), False),
    "masters": (lambda: keras.optimizers.AdamW(1e-2), True),
}


@pytest.fixture
def compiled(monkeypatch):
    """The graphs that reach the compiler."""
    graphs, compile = [], torch.compile

    def counting(graph, inputs):
        graphs.append(graph)
        return compile_fx.compile_fx(graph, inputs)

    monkeypatch.setattr(torch, "compile", lambda f, **given: compile(f, backend=counting, **given))
    monkeypatch.setattr(programs, "_programs", {})
    monkeypatch.setattr(sweep, "COMPILED_FROM", 8192)
    return graphs


def trained(recipe, jit_compile):
    make, has_masters = RECIPES[recipe]
    draws = np.random.default_rng(0)
    weights = [keras.Variable(draws.normal(0, 0.1, shape), dtype="float16") for shape in SHAPES]
    optimizer = kerasmp.wrap(
        make(), master_weights=has_masters, loss_scale=1, jit_compile=jit_compile
    )
    start = np.concatenate([numpy(weight).ravel() for weight in weights])
    for step in range(6):
        grads = [torch.tensor(draws.normal(size=shape)).half() for shape in SHAPES]
        grads[0][0, 0] *= np.inf if step == 3 else 1
        optimizer.apply(grads, weights)
    return np.concatenate([numpy(weight).ravel() for weight in weights]) - start


@pytest.mark.parametrize(
    "recipe",
    ["8 bits", *(pytest.param(r, marks=pytest.mark.slow_on("torch")) for r in list(RECIPES)[1:])],
)
def test_one_program_serves_all_shapes_and_moves_the_weights_alike(recipe, compiled, selecting):
    expected = trained(recipe, False)
    assert not compiled
    found = trained(recipe, "auto")
    assert len(compiled) == 1
    assert np.mean(found != expected) < 0.01
    assert np.linalg.norm(found - expected) < 1e-3 * np.linalg.norm(expected)


def test_without_a_compiler_the_ops_run_one_by_one(compiled, monkeypatch):
    def missing(*_):
        raise FileNotFoundError("g++")

    monkeypatch.setattr(compile_fx, "compile_fx", missing)
    assert_same([trained("8 bits", "auto")], [trained("8 bits", False)])
    assert len(compiled) == 1


def test_the_way_around_int16_keeps_every_finite_bit_pattern(monkeypatch):
    monkeypatch.setattr(programs, "is_recorded", lambda _: True)
    bits = np.arange(-(2**15), 2**15, dtype="int16")
    bits = bits[np.isfinite(bits.view("float16"))]
    assert_same([backend.bits_of_half(torch.tensor(bits.view("float16")))], [bits])
    assert_same([backend.as_half(torch.tensor(bits).int()).view(torch.int16)], [bits])


@pytest.mark.filterwarnings("ignore::UserWarning:torch")
def test_a_compiled_fit_runs_the_step_once_and_in_its_plan(monkeypatch):
    """Dynamo traces the step's chain here. Its graphs are run as they are, which saves a minute."""
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **_: compile(f, backend="eager"))

    def trained(jit_compile):
        model = mlp(kerasmp.wrap("sgd", policy="mixed_bfloat16"), jit_compile=jit_compile)
        fit(model, *regression(16))
        return model.weights

    assert_close(trained(True), trained(False), 1e-6)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: keras.optimizers.AdamW(clipnorm=0.5), {}),
        (lambda: keras.optimizers.SGD(momentum=0.9), {"master_weights": False}),
        (lambda: kerasmp.CompactAdam(bits=8), {"master_weights": False}),
        (kerasmp.CompactAdam, {}),
    ],
)
def test_small_16_bit_variables_are_updated_together_with_the_same_bits(
    make, options, form, monkeypatch
):
    shapes = [(64, 128), (128, 64), (8200,), (5,), ()] * 12

    def run():
        variables = make_variables(shapes, "bfloat16")
        optimizer, ops = kerasmp.wrap(make(), **options), []
        for grads in make_gradients(2, shapes):
            grads = [torch.as_tensor(grad).bfloat16() for grad in grads]
            ops.clear()
            with private.Dispatching(lambda op, a, k: ops.append(op) or op(*a, **k)):
                feed(optimizer, grads, variables)
        return values([*variables, *optimizer.inner_optimizer.variables]), len(ops)

    together, few = run()
    monkeypatch.setattr("kerasmp.backend.torch.sweep._TOGETHER_BELOW", 0)
    alone, many = run()
    assert_same(together, alone)
    assert few < many / 2
