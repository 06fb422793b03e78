"""Sets the stages on a layer's methods according to its part of the plan."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from kerasmp._keras.calls import RUN_GRAPH, last_matmul
from kerasmp._keras.interception import FORWARD, Stage, Transform, chains_of, decorating, intercept
from kerasmp._keras.layers import graph_of
from kerasmp._keras.records import LayerRecord, note, record_of
from kerasmp.fast_layers import serving
from kerasmp.transforms import (
    chunks,
    dequantized_reads,
    factored_product,
    flash_attention,
    lora_entry,
    saved_config,
    second_run,
    segments,
    widening,
)


class _Row(NamedTuple):
    """Says which transforms go into one stage of which methods, and for which layers."""

    applies: Callable[[LayerRecord], Any]
    stage: Stage
    transforms: dict[str | tuple[str, ...], Transform]


_TABLE = (
    _Row(
        lambda record: record.chunk_rows,
        Stage.CHUNK_MODEL,
        {
            FORWARD: chunks.call_model,
            ("train_step", "test_step"): chunks.step,
            "compute_loss": chunks.compute_loss,
            "compute_metrics": chunks.compute_metrics,
            "make_train_function": decorating("train_function", chunks.checking_labels),
            "make_test_function": decorating("test_function", chunks.checking_labels),
        },
    ),
    _Row(lambda record: record.is_chunked_head, Stage.CHUNK_HEAD, {FORWARD: chunks.call_head}),
    _Row(
        lambda record: record.recomputed == "whole",
        Stage.RECOMPUTE,
        {FORWARD: second_run.call_layer},
    ),
    _Row(
        lambda record: record.serves_remat,
        Stage.RECOMPUTE,
        {"rematerialized_call": second_run.in_place_of_remat},
    ),
    _Row(
        lambda record: record.widens_result or record.result_dtype or record.is_cast_in_a_view,
        Stage.WIDEN,
        {FORWARD: widening.call},
    ),
    _Row(lambda record: record.serves_flash, Stage.FLASH, {FORWARD: flash_attention.call}),
    _Row(lambda record: record.is_factored, Stage.PRODUCT, {FORWARD: factored_product.call}),
    _Row(
        lambda record: record.keeps_lora,
        Stage.FILES,
        {"save_own_variables": lora_entry.save, "load_own_variables": lora_entry.load},
    ),
    _Row(lambda record: record.keeps_lora, Stage.MARK_LORA, {"get_config": lora_entry.get_config}),
    _Row(
        lambda record: record.unsaved_policy, Stage.FILES, {"get_config": saved_config.get_config}
    ),
)


def follow_record(layer: keras.Layer) -> None:
    """Adds the stages that the layer's record calls for, and removes those that it does not."""
    record = record_of(layer)
    has_stages = bool(chains_of(layer))
    serving.follow_own_dtype(layer)
    if record.is_factored and layer.quantization_mode:
        dequantized_reads.install()
    for applies, stage, transforms in _TABLE:
        is_on = applies(record)
        if is_on or has_stages:
            for methods, transform in transforms.items():
                intercept(layer, methods, stage, transform if is_on else None)
    graph = graph_of(layer)
    if graph is not None:
        is_cut = record.recomputed == "segments"
        intercept(graph, RUN_GRAPH, Stage.RECOMPUTE, segments.run if is_cut else None)
        product = last_matmul(graph) if record.is_chunked_head or has_stages else None
        if product:
            hold_back = chunks.call_head if record.is_chunked_head else None
            note(product, is_chunked_head=record.is_chunked_head)
            intercept(product, "call", Stage.CHUNK_HEAD, hold_back)
    # Under a `RematScope`, a Sequential's inner graph would recompute itself a second time.
    if graph not in (None, layer):
        once = second_run.without_remat if record.serves_remat else None
        intercept(graph, "rematerialized_call", Stage.RECOMPUTE, once)
