"""Tells the embedding tables that are only looked up from those that are also used whole."""

import keras

from kerasmp.backend import backend
from kerasmp.backend.interface import Tensor, Variable
from kerasmp.conversion import calls, layer_paths, probes
from kerasmp.conversion.dataflow import Flow
from kerasmp.conversion.sandbox import Sandbox


def is_table(layer: keras.Layer) -> bool:
    """Whether it is an embedding whose `call` is Keras's or KerasHub's own."""
    is_stock = type(layer).call.__module__.startswith(("keras.", "keras_hub."))
    return isinstance(layer, keras.layers.Embedding) and is_stock and not layer.lora_enabled


def with_logits(layers: layer_paths.Layers, flow: Flow) -> set[str]:
    """The paths of those that also compute logits."""
    multiplying = {node.owner for node in flow.nodes if node.stack and "MatMul" in node.op}
    return {path for path, layer in layers.items() if path in multiplying and is_table(layer)}


def with_sparse_gradients(model: keras.Layer) -> list[Variable]:
    """The tables of which only rows are looked up. Empty if the model needs data to be called."""
    layers = layer_paths.of(model)
    tables = {
        path: layer.embeddings
        for path, layer in layers.items()
        if is_table(layer) and layer.trainable_weights and layer.embeddings.regularizer is None
    }
    if not (tables and backend.has_sparse_gradients):
        return []
    try:
        survey = probes.survey(Sandbox(model), layers, modes=(False,))
    except probes.NeedsBatchError:
        return []
    tied = [p for p in with_logits(layers, survey.flow) if getattr(layers[p], "tie_weights", True)]
    whole = {id(tables.get(path)) for path in tied}

    def on_read(reader: keras.Layer, table: Variable, _value: Tensor) -> None:
        whole.update(() if is_table(reader) else [id(table)])

    calls.watch_weights(survey.probes, layers, tables.values(), on_read)
    return [table for table in tables.values() if id(table) not in whole]
