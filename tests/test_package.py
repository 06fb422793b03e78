"""The layout, the imports, and the examples in docstrings."""

import ast
import doctest
import graphlib
import importlib
import inspect
import re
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
TIERS = ["_version", "_internal", "_keras", "backend", "scalers", "policy", "regularizer", "step"]
TIERS += ["optimizers", "transforms", "fast_layers", "sandbox", "plan", "analysis", "training"]
TIERS += ["wrap", "cli"]
FRAMEWORKS = {"tensorflow", "jax", "jaxlib", "optax", "torch"}
WITH_EXAMPLES = [module for module, path in MODULES.items() if ">>>" in path.read_text()]


def imports(module):
    return imports_of(MODULES[module])


def imports_of(path):
    found = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            found.update([node.module, *(f"{node.module}.{alias.name}" for alias in node.names)])
    return found


def test_imports_point_down_the_tiers_without_cycles():
    graph = {module: imports(module) & set(MODULES) for module in MODULES}
    tier = {module: TIERS.index(module.split(".")[1]) for module in MODULES}
    assert [(a, b) for a in graph for b in graph[a] if tier[b] > tier[a]] == []
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("kerasmp.backend.interfaces.ops") < order.index("kerasmp.step.algorithm")


def test_only_a_backends_own_folder_and_the_benchmarks_peers_know_its_framework():
    for module in MODULES:
        found = {name.split(".")[0] for name in imports(module)} & FRAMEWORKS
        found |= {
            n.split(".")[2] for n in imports(module) if n.startswith("kerasmp.backend.")
        } & FRAMEWORKS
        if not module.startswith("kerasmp.cli.bench.peers."):
            assert found <= ({module.split(".")[2]} if ".backend." in module else set()), module


def test_only_the_files_named_for_it_import_private_modules():
    """Ruff's SLF rule does the same for private attributes."""
    private = ("keras.src", "tensorflow.python", "jax._src", "torch._")
    found = [m for m in MODULES if any(name.startswith(private) for name in imports(m))]
    assert found and all("._keras." in m or m.endswith(".private") for m in found)


def replacements(tree, ours):
    """The places that set an attribute of an object which is not of kerasmp's own classes."""
    for node in ast.walk(tree):
        text = ast.unparse(node) if isinstance(node, ast.expr) else ""
        is_store = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
        is_attribute = isinstance(node, ast.Attribute) and node.attr not in ours
        is_item = isinstance(node, ast.Subscript) and re.match(FOREIGN_DICT, text)
        is_call = isinstance(node, ast.Call) and re.match(FOREIGN_CALL, text)
        if is_call or (is_store and (is_attribute or is_item)):
            yield text


FOREIGN_DICT = r"(vars\((?!self\))[\w.]+\)|(?!self\.__|twin\.__)[\w.]+\.__dict__)"
FOREIGN_CALL = rf"patched\(|(set|del)attr\((?!self\b)|{FOREIGN_DICT}\.(update|pop|setdefault|clear)"


def test_only_the_owner_of_interception_replaces_attributes_of_keras_and_the_frameworks():
    trees = {module: ast.parse(path.read_text()) for module, path in MODULES.items()}
    classes = [n for tree in trees.values() for n in ast.walk(tree) if isinstance(n, ast.ClassDef)]
    ours = {"stop_training", "trainable", "enabled"}  # Switches that are there to be set.
    ours |= {"_repr_png_", "backward_function", "showwarning"}  # On objects that are made for it.
    for node in (node for cls in classes for node in ast.walk(cls)):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
            ours |= {node.attr} if isinstance(node.ctx, ast.Store) else set()
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            ours.add(node.target.id)
    offences = "layer.call = f; vars(model)['fit'] = f; setattr(a, b, f); patched(a, b=f)"
    assert len(list(replacements(ast.parse(offences), ours))) == 4
    found = {
        module: list(replacements(tree, ours))
        for module, tree in trees.items()
        if not ("._keras." in module or module.endswith(".private") or ".peers." in module)
    }
    assert {module: places for module, places in found.items() if places} == {}


def test_no_test_module_is_imported_by_another():
    for path in (ROOT / "tests").rglob("*.py"):
        assert not [n for n in imports_of(path) if n.startswith("tests.") and ".test_" in n], path


@pytest.mark.parametrize("name", kerasmp.__all__)
def test_help_on_a_public_name_has_its_arguments_its_result_and_an_example(name):
    public = getattr(kerasmp, name)
    text = inspect.getdoc(public)
    takes_arguments = not inspect.isabstract(public) and inspect.signature(public).parameters
    assert ">>>" in text
    assert ("Args:" in text) == bool(takes_arguments)
    assert ("Returns:" in text) == (inspect.isfunction(public) and name != "quantizing")


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_the_examples_in_docstrings_hold(module):
    result = doctest.testmod(importlib.import_module(module))
    assert (result.failed, result.attempted > 0) == (0, True)


@pytest.mark.process
def test_importing_and_making_a_policy_patch_nothing_and_start_no_device():
    program = """
import os, sys, keras
watched = keras.Layer, keras.Model, keras.optimizers.Optimizer, keras.optimizers.LossScaleOptimizer
before = [dict(vars(cls)) for cls in watched]
del sys.argv, os.dup2
import kerasmp
assert before == [dict(vars(cls)) for cls in watched]
assert float(kerasmp.set_global_policy("mixed_float16").scaler.scale) == 2**15
if keras.backend.backend() == "tensorflow":
    import tensorflow as tf
    assert int(kerasmp.Policy("auto", loss_scale="logmax").scaler.steps) == 0
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
elif keras.backend.backend() == "jax":
    import jax
    jax.config.update("jax_num_cpu_devices", 3)  # Refused once the devices have started.
"""
    done = python("-c", program)
    assert done.returncode == 0, done.stderr


@pytest.mark.process
@pytest.mark.backends("tensorflow")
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
@pytest.mark.backends("jax")  # Keras's NumPy backend needs JAX.
def test_a_backend_that_cannot_train_gets_an_error_that_says_so():
    assert "backend='numpy'" in python("-c", "import kerasmp", KERAS_BACKEND="numpy").stderr


def test_a_feature_without_its_extra_names_the_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    with pytest.raises(ImportError, match=r"kerasmp\[plot\]"):
        kerasmp.LossScaleLogger().plot()
    assert main(["demo"]) == 2
    assert "kerasmp[demo]" in capsys.readouterr().err


def test_no_module_reads_bytecode():
    sources = (path.read_text(encoding="utf-8") for path in (ROOT / "kerasmp").rglob("*.py"))
    assert not any(re.search(r"^\s*(import|from) dis\b", text, re.M) for text in sources)
