"""Decides which weights of a model under a mixed policy can be stored in 16 bits."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import keras

from kerasmp._internal import formats
from kerasmp._keras import layer_tree
from kerasmp._keras.layer_tree import layer_paths
from kerasmp._keras.layers import is_autocast, own_parameters, own_weights
from kerasmp._keras.stock_layers import has_stock_call
from kerasmp._keras.variables import watching_variable
from kerasmp.backend import Tensor, Variable, backend, inspector
from kerasmp.plan import lint
from kerasmp.plan.layer_plan import LayerPlan, LayerSetting
from kerasmp.plan.weight_storage import Dtypes
from kerasmp.sandbox import calls
from kerasmp.sandbox.batches import Batch
from kerasmp.sandbox.dataflow import Flow, ModelCall
from kerasmp.sandbox.sandbox import Sandbox
from kerasmp.sandbox.stand_ins import StandIns


def tied_embeddings(layers: layer_tree.Layers, flow: Flow, *, frozen_only: bool) -> set[str]:
    """Returns the embeddings that also compute logits, and can do so in float32."""
    multiplying = {node.owner for node in flow.nodes if node.stack and "MatMul" in node.op}
    return {
        path
        for path, layer in layers.items()
        if path in multiplying and _is_table(layer) and hasattr(layer, "reverse_dtype")
        if not (frozen_only and layer.trainable_weights)
    }


def tables(layers: layer_tree.Layers, *, frozen_only: bool) -> set[str]:
    """Returns the embeddings. A lookup gains no time from 16 bits, but its table gains memory."""
    return {
        path
        for path, layer in layers.items()
        if isinstance(layer, keras.layers.Embedding)
        if not (frozen_only and layer.trainable_weights)
    }


def choose(
    layers: layer_tree.Layers, model_calls: Iterable[ModelCall], *, frozen_only: bool
) -> Dtypes:
    """Returns the weights to store in 16 bits under the layers' present plan, with their dtypes.

    Those are the weights that Keras casts at each use anyway, and that only an optimizer writes.
    """
    dtypes = dict[int, tuple[Variable, str]]()
    refused = set[int]()
    tables = set[int]()
    for layer in layers.values():
        parameters = set(map(id, own_parameters(layer)))
        for weight in own_weights(layer):
            dtypes[id(weight)] = weight, layer.compute_dtype
            is_cast = formats.is_16_bit(layer.compute_dtype) and is_autocast(weight)
            is_plain = weight.dtype == "float32" and id(weight) in parameters
            if not (is_cast and is_plain) or _needs_float32(weight, frozen_only):
                refused.add(id(weight))
            if _is_table(layer):
                # An embedding reads its table in float32 and then casts the rows. That gives the
                # same result as a 16-bit table does.
                tables.add(id(weight))

    def on_read(reader: keras.Layer, weight: Variable, value: Tensor) -> None:
        is_own = id(weight) in tables and _is_table(reader)
        if not is_own and formats.dtype_name(value.dtype) != dtypes[id(weight)][1]:
            refused.add(id(weight))

    watched = [weight for key, (weight, _) in dtypes.items() if key not in refused]
    _watch_weights(model_calls, layers, watched, on_read, lambda weight: refused.add(id(weight)))
    return [pair for key, pair in dtypes.items() if key not in refused]


def still_fitting(layers: layer_tree.Layers, stored: Mapping[int, str]) -> Dtypes:
    """Returns the weights in `stored`, by id, whose layers still compute in the stored dtype."""
    pairs = ((w, layer.compute_dtype) for layer in layers.values() for w in own_weights(layer))
    return [(weight, dtype) for weight, dtype in pairs if stored.get(id(weight)) == dtype]


def written_by_step(sandbox: Sandbox, batch: Batch, weights: list[Variable]) -> set[int]:
    """Returns the ids of the weights that a model's own `train_step` changes by itself.

    Each weight is shifted a little first. Otherwise a moving average that still equals its network
    would not move.
    """
    with sandbox.entered(stand_ins=StandIns()), inspector.op_by_op():
        for number, weight in enumerate(weights):
            backend.write(weight, backend.read(weight) * (1 + 2**-6) + (1 + number % 97) * 2**-12)
        before = [_checksum(weight) for weight in weights]
        sandbox.train(batch)
        return {id(w) for w, old in zip(weights, before, strict=True) if _checksum(w) != old}


def _checksum(weight: Variable) -> int:
    return zlib.crc32(inspector.as_numpy(backend.read(weight)).tobytes())


def pure(layers: layer_tree.Layers, plan: LayerPlan) -> LayerPlan:
    """Returns a plan with the pure policy in each 16-bit layer that has no weight left to cast."""
    mixed = {p for p, own in plan.settings.items() if plan.is_narrow(p) and "float32" in own.stored}
    casting = {
        id(layers[path])
        for path in mixed
        for weight, dtype in zip(
            own_parameters(layers[path]), plan.settings[path].stored, strict=False
        )
        if dtype == "float32" and is_autocast(weight)
    }

    def change(path: str, own: LayerSetting) -> LayerSetting:
        # A parent may read its children's weights itself.
        casts = not casting.isdisjoint(map(id, layer_paths(layers[path]).values()))
        stays = casts or path in mixed or not plan.is_narrow(path)
        return own if stays else own.under(own.policy.compute_dtype, own.reason)

    return plan.changing(change)


def _needs_float32(weight: Variable, frozen_only: bool) -> bool:
    is_special = weight.name.startswith("lora_") or weight.overwrite_with_gradient
    is_penalised = lint.is_plain_regularizer(weight.regularizer)
    return is_special or is_penalised or (frozen_only and weight.trainable)


def _is_table(layer: keras.Layer) -> bool:
    """Says whether the layer is an embedding with a stock `call` and without LoRA."""
    is_stock = isinstance(layer, keras.layers.Embedding) and has_stock_call(layer)
    return is_stock and not layer.lora_enabled


def _watch_weights(
    model_calls: Iterable[ModelCall],
    layers: layer_tree.Layers,
    weights: list[Variable],
    on_read: Callable[[keras.Layer, Variable, Tensor], None],
    on_write: Callable[[Variable], None],
) -> None:
    """Runs each of the model's calls, and reports the reads and writes of these weights.

    `on_read` gets the innermost running layer, the weight, and its value after Keras's cast.
    """
    running: list[keras.Layer] = []

    def on_call(path: str, call: Any, args: Any, kwargs: Any) -> Any:
        running.append(layers[path])
        try:
            return call(*args, **kwargs)
        finally:
            running.pop()

    def read(weight: Variable, value: Tensor) -> None:
        if running:
            on_read(running[-1], weight, value)

    @contextlib.contextmanager
    def watching() -> Iterator[None]:
        with calls.hooked(layers, on_call, lambda *_: None), contextlib.ExitStack() as stack:
            for weight in weights:
                hooks = functools.partial(read, weight), functools.partial(on_write, weight)
                stack.enter_context(watching_variable(weight, *hooks))
            yield

    for model_call in model_calls:
        model_call(watching)
