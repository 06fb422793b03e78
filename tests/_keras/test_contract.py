"""The contract holds on this Keras, lists all that the code uses, and is the manual's table."""

import ast
import importlib
import re
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers

import kerasmp
from kerasmp._keras import attention, calls, contract, data, trainer
from kerasmp._keras.interception import Stage, intercept, patched
from tests.helpers import BACKEND, ROOT, mlp
from tests.programs.patch_table import patch_table


def module(name):
    return importlib.import_module(name)


def fitted():
    model = mlp(keras.optimizers.Adam(), metrics=["mae"])
    model.train_on_batch(np.ones((2, 4)), np.ones((2, 1)))
    return model


def built(layer, shape=(1, 2)):
    layer.build(shape)
    return layer


def epoch_iterator():
    own = vars(module(f"keras.src.backend.{BACKEND}.trainer")).items()
    cls = next(v for k, v in own if re.fullmatch(r"\w+EpochIterator", k))
    options = {"distribute_strategy": mlp().distribute_strategy} if BACKEND == "tensorflow" else {}
    return cls(x=np.ones((2, 1)), **options)


def loader_adapter():
    loader = module("torch").utils.data.DataLoader([(np.ones(1), np.ones(1))])
    return module("keras.src.trainers.data_adapters").get_data_adapter(loader)


def store():
    found = module("keras.src.saving.saving_lib").H5IOStore("m.weights.h5", mode="w")
    found.make("a")
    found.close()
    return found


def quantized_weight():
    layer = built(layers.Dense(2))
    layer.quantize("int8")
    return layer._quantized_weight() if hasattr(layer, "_quantized_weight") else None


SAMPLES = {
    "Model.evaluate": lambda: keras.Model.evaluate,
    "Layer": lambda: built(layers.Dense(1)),
    "Dense": lambda: built(layers.Dense(1)),
    "EinsumDense": lambda: layers.EinsumDense("ab,bc->ac", 1),
    "Embedding": lambda: built(layers.Embedding(2, 2)),
    "ReversibleEmbedding": lambda: layers.ReversibleEmbedding(2, 2),
    "MultiHeadAttention": lambda: layers.MultiHeadAttention(1, 2),
    "LSTM": lambda: layers.LSTM(1),
    "QuantizedWeight": quantized_weight,
    "backend": lambda: module("keras.src.backend"),
    "backend.nn": attention.function_module,
    "Normalization": lambda: built(layers.Normalization()),
    "Sequential": mlp,
    "Functional": lambda: keras.Model(x := keras.Input((1,)), x + 1),
    "KerasTensor": lambda: keras.KerasTensor((1,)),
    "DTypePolicy": lambda: keras.DTypePolicy("float32"),
    "Variable": lambda: keras.Variable(1.0),
    "LossScaleOptimizer": lambda: kerasmp.wrap("sgd"),
    "LossFunctionWrapper": keras.losses.MeanSquaredError,
    "MeanMetricWrapper": keras.metrics.MeanSquaredError,
    "EpochIterator": epoch_iterator,
    "ArrayDataAdapter": lambda: data.ArrayDataAdapter(np.ones((2, 1))),
    "TorchDataLoaderAdapter": loader_adapter,
    "data_adapter_utils": lambda: module("keras.src.trainers.data_adapters.data_adapter_utils"),
    "H5IOStore": store,
    "Callback": keras.callbacks.Callback,
    "ModelCheckpoint": lambda: keras.callbacks.ModelCheckpoint("m.keras"),
    "SwapEMAWeights": keras.callbacks.SwapEMAWeights,
    "GLOBAL_STATE_TRACKER": lambda: calls._STATE.GLOBAL_STATE_TRACKER,
    "jax.random": lambda: module("jax.random"),
    "reduce_sum_p": lambda: module("jax.lax").reduce_sum_p,
    "backend.random": lambda: module("keras.src.backend").random,
    "function_context": lambda: module(
        "tensorflow.python.eager.polymorphic_function.function_context"
    ),
    "jax.nn": lambda: module("jax.nn"),
    "tf.random": lambda: module("tensorflow").random,
    "Context": lambda: module("tensorflow.python.eager.context").context(),
    "StrategyExtended": lambda: mlp().distribute_strategy.extended,
    "Function": lambda: module("tensorflow").function(print),
    "eager_function_run": lambda: module(
        "tensorflow.python.eager.polymorphic_function.eager_function_run"
    ),
    "trainer": lambda: module("keras.src.backend.tensorflow.trainer"),
    "Graph._thread_local": lambda: module("tensorflow").compat.v1.get_default_graph()._thread_local,
    "torch.distributed": lambda: module("torch.distributed"),
    "eval_frame": lambda: module("torch._dynamo.eval_frame"),
    "torch.optim.Optimizer": lambda: module("torch").optim.Optimizer,
    **{
        name: lambda name=name: module(f"tensorflow.python.ops.{name}")
        for name in (
            "gen_math_ops",
            "gen_nn_ops",
            "gen_random_ops",
            "gen_stateless_random_ops_v2",
            "nn_ops",
        )
    },
}


def test_this_keras_has_every_name_of_the_contract(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = fitted()
    known = {"Model": model, "Optimizer": model.optimizer, "Adam": model.optimizer}
    known |= {"CompileLoss": model._compile_loss, "CompileMetrics": model._compile_metrics}
    owners = {clause.owner for clause in contract.CLAUSES if clause.applies}
    samples = {owner: known[owner] if owner in known else SAMPLES[owner]() for owner in owners}
    missing = [(o, n) for o in owners for n in contract.names_of(o) if not hasattr(samples[o], n)]
    assert missing == []
    # What only later releases have, this one lacks, or the code would take the wrong way.
    later = [c for c in contract.CLAUSES if not c.applies and c.only[0].isdigit()]
    assert [c for c in later if c.reads and hasattr(SAMPLES[c.owner](), c.reads)] == []


def test_the_names_that_keras_makes_late_are_in_its_source():
    sources = (Path(keras.__file__).parent / "src").rglob("*.py")
    words = set(re.findall(r"\w+", "".join(path.read_text("utf-8") for path in sources)))
    used = (w for c in contract.CLAUSES if c.applies for w in f"{c.reads} {c.patches}".split())
    assert {word for word in used if word.endswith("?") and word[:-1] not in words} == set()


def test_every_private_attribute_that_the_code_touches_is_in_the_contract():
    declared = {w.rstrip("?") for c in contract.CLAUSES for w in f"{c.reads} {c.patches}".split()}
    nodes = [
        node
        for path in (ROOT / "kerasmp/_keras").glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
    ]
    used = {
        node.attr
        for node in nodes
        if isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr)
        if ast.unparse(node.value) != "self"
    }
    assert len(used) > 50
    assert used - declared == {"_replace"}  # That of a named tuple.


def test_patching_a_name_that_does_not_exist_names_the_versions_and_changes_nothing():
    layer = layers.Dense(1)
    before, message = dict(vars(layer)), rf"Dense.gone.*Keras {keras.__version__}.*3.12 to"
    with pytest.raises(contract.ContractError, match=message), patched(layer, gone=1):
        pass
    with pytest.raises(contract.ContractError, match=message):
        intercept(layer, "gone", Stage.WATCH, print)
    with pytest.raises(contract.ContractError, match="not among"), patched(layer, units=2):
        pass
    assert vars(layer) == before


def test_a_broken_contract_stops_only_the_feature_that_needs_it(monkeypatch):
    gone = contract.imported("keras.src.losses.losses", "Gone")
    monkeypatch.setattr(trainer, "LossFunctionWrapper", gone)
    model, x, y = mlp(kerasmp.wrap("sgd")), np.ones((2, 4)), np.ones((2, 1))
    assert np.isfinite(model.fit(x, y, verbose=0).history["loss"][0])
    with pytest.raises(contract.ContractError, match="Gone"):
        trainer.function_of(keras.losses.MeanSquaredError())


def test_the_manuals_table_is_made_from_the_contract():
    assert patch_table() in (ROOT / "docs/architecture.md").read_text()
