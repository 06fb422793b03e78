"""Decides which weights of a model under a mixed policy can be stored in 16 bits."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras

from kerasmp._internal import formats, keras_private
from kerasmp.backend import backend, inspector
from kerasmp.backend.interface import Tensor, Variable
from kerasmp.conversion import calls, layer_paths, lint
from kerasmp.conversion.assignment import Assignment
from kerasmp.conversion.batches import Batch
from kerasmp.conversion.dataflow import Flow, Probe
from kerasmp.conversion.sandbox import Sandbox
from kerasmp.conversion.stand_ins import StandIns
from kerasmp.conversion.storage import Dtypes


def tied_embeddings(layers: layer_paths.Layers, flow: Flow, *, frozen_only: bool) -> set[str]:
    """Those that also compute logits, and can do that in float32 from a 16-bit table."""
    multiplying = {node.owner for node in flow.nodes if node.stack and "MatMul" in node.op}
    return {
        path
        for path, layer in layers.items()
        if path in multiplying and _is_table(layer) and hasattr(layer, "reverse_dtype")
        if not (frozen_only and layer.trainable_weights)
    }


def choose(assignment: Assignment, probes: Iterable[Probe], *, frozen_only: bool) -> Dtypes:
    """The weights that Keras casts anyway, and that nothing but an optimizer writes."""
    layers, dtypes, refused = assignment.layers, dict[int, tuple[Variable, str]](), set[int]()
    tables = set[int]()
    for path, layer in layers.items():
        parameters = set(map(id, keras_private.own_parameters(layer)))
        for weight in keras_private.own_weights(layer):
            dtypes[id(weight)] = weight, layer.compute_dtype
            is_cast = assignment.is_narrow(path) and keras_private.is_autocast(weight)
            is_plain = weight.dtype == "float32" and id(weight) in parameters
            if not (is_cast and is_plain) or _needs_float32(weight, frozen_only):
                refused.add(id(weight))
            # It reads its table in float32 and casts the rows, which comes to the same.
            tables.update([id(weight)] if _is_table(layer) else [])

    def on_read(reader: keras.Layer, weight: Variable, value: Tensor) -> None:
        is_own = id(weight) in tables and _is_table(reader)
        if not is_own and formats.dtype_name(value.dtype) != dtypes[id(weight)][1]:
            refused.add(id(weight))

    watched = [weight for key, (weight, _) in dtypes.items() if key not in refused]
    _watch_weights(probes, layers, watched, on_read, lambda weight: refused.add(id(weight)))
    return [pair for key, pair in dtypes.items() if key not in refused]


def written_by_step(sandbox: Sandbox, batch: Batch, weights: list[Variable]) -> set[int]:
    """The ids of those that a model's own `train_step` changes by itself, in whatever way.

    They are shifted first, since an average that still equals its network would not move.
    """
    with sandbox.entered(stand_ins=StandIns()), inspector.op_by_op():
        for number, weight in enumerate(weights):
            backend.write(weight, backend.read(weight) * (1 + 2**-6) + (1 + number % 97) * 2**-12)
        before = [_checksum(weight) for weight in weights]
        sandbox.train(batch)
        return {id(w) for w, old in zip(weights, before, strict=True) if _checksum(w) != old}


def _checksum(weight: Variable) -> int:
    return zlib.crc32(inspector.as_numpy(backend.read(weight)).tobytes())


def make_pure(assignment: Assignment) -> None:
    """Gives the pure policy to each 16-bit layer that has no float32 weight left to cast."""
    mixed = {
        id(layer)
        for path, layer in assignment.layers.items()
        if assignment.is_narrow(path)
        and any(weight.dtype == "float32" for weight in keras_private.own_weights(layer))
    }
    for path, layer in assignment.layers.items():
        # A parent may read its children's weights itself.
        inside = [part for part in layer_paths.of(layer).values() if id(part) in mixed]
        weights = [weight for part in inside for weight in keras_private.own_parameters(part)]
        casts = any(w.dtype == "float32" and keras_private.is_autocast(w) for w in weights)
        if assignment.is_narrow(path) and id(layer) not in mixed and not casts:
            keras_private.set_policy(layer, keras.DTypePolicy(layer.compute_dtype))


def _needs_float32(weight: Variable, frozen_only: bool) -> bool:
    is_special = weight.name.startswith("lora_") or weight.overwrite_with_gradient
    is_penalised = lint.is_plain_regularizer(weight.regularizer)
    return is_special or is_penalised or (frozen_only and weight.trainable)


def _is_table(layer: keras.Layer) -> bool:
    """Whether it is an embedding whose `call` is Keras's or KerasHub's own."""
    is_stock = type(layer).call.__module__.startswith(("keras.", "keras_hub."))
    return isinstance(layer, keras.layers.Embedding) and is_stock and not layer.lora_enabled


def _watch_weights(
    probes: Iterable[Probe],
    layers: layer_paths.Layers,
    weights: list[Variable],
    on_read: Callable[[keras.Layer, Variable, Tensor], None],
    on_write: Callable[[Variable], None],
) -> None:
    """Runs each probe. `on_read` gets the innermost layer, the weight and its value as cast."""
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
                stack.enter_context(keras_private.watching_variable(weight, *hooks))
            yield

    for probe in probes:
        probe(watching)
