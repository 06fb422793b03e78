"""The layout, the imports, and the examples in docstrings."""

import ast
import doctest
import graphlib
import importlib
import sys

import pytest

import kerasmp
from kerasmp.cli.main import main
from tests.helpers import ROOT, python

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path
    for path in sorted((ROOT / "kerasmp").rglob("*.py"))
    if not path.stem.startswith("__")
}
TIERS = {"cli": 4, "callbacks": 3, "models": 3, "diagnosis": 3, "step": 2}
TIERS |= {"policy": 1, "update_rules": 1, "regularizer": 1}


def imports(module):
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            found.update([node.module, *(f"{node.module}.{alias.name}" for alias in node.names)])
    return found


def test_imports_point_down_the_tiers_without_cycles():
    graph = {module: imports(module) & set(MODULES) for module in MODULES}
    tier = {module: TIERS.get(module.split(".")[1], 0) for module in MODULES}
    assert [(a, b) for a in graph for b in graph[a] if tier[b] > tier[a]] == []
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("kerasmp._keras") < order.index("kerasmp.step.algorithm")


def test_one_file_imports_private_modules():
    """Ruff's SLF rule does the same for private attributes."""
    private = ("keras.src", "tensorflow.python")
    assert [m for m in MODULES if any(i.startswith(private) for i in imports(m))] == [
        "kerasmp._keras"
    ]


@pytest.mark.parametrize("module", [m for m, path in MODULES.items() if ">>>" in path.read_text()])
def test_the_examples_in_docstrings_hold(module):
    result = doctest.testmod(importlib.import_module(module))
    assert (result.failed, result.attempted > 0) == (0, True)


@pytest.mark.process
def test_importing_and_making_a_policy_patch_nothing_and_start_no_device():
    program = """
import keras, tensorflow as tf
watched = keras.Layer, keras.Model, keras.optimizers.Optimizer, keras.optimizers.LossScaleOptimizer
before = [dict(vars(cls)) for cls in watched]
import kerasmp
assert before == [dict(vars(cls)) for cls in watched]
assert float(kerasmp.set_global_policy("mixed_float16").scaler.scale) == 2**15
assert int(kerasmp.Policy("auto", loss_scale="logmax").scaler.steps) == 0
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
"""
    done = python("-c", program)
    assert done.returncode == 0, done.stderr


@pytest.mark.process
def test_a_saved_model_opens_where_kerasmp_is_not_installed():
    program = """
import sys
sys.modules["kerasmp"] = None
import keras
model = keras.saving.load_model("tests/fixtures/v1_dynamic.keras", compile=False)
print(model.layers[0].compute_dtype)
"""
    assert python("-c", program).stdout == "float16\n"


@pytest.mark.process
def test_another_backend_gets_an_error_that_says_so():
    assert "backend='jax'" in python("-c", "import kerasmp", KERAS_BACKEND="jax").stderr


def test_a_feature_without_its_extra_names_the_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    with pytest.raises(ImportError, match=r"kerasmp\[plot\]"):
        kerasmp.LossScaleLogger().plot()
    assert main(["demo"]) == 2
    assert "kerasmp[demo]" in capsys.readouterr().err
