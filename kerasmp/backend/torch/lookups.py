"""Sums the gradient of a 16-bit table in float32 where rows were looked up several times.

PyTorch adds each entry to the 16-bit sum, which stops growing once it is a few hundred times an
entry. `scale_loss` can reach the whole backward graph from the loss, so this works for any layer
and any loop.
"""

from typing import Any

import torch

from kerasmp._internal import formats
from kerasmp.backend.torch import private

_GATHERS = {"IndexSelectBackward0", "GatherBackward0", "TakeBackward0"}


def sum_in_float32(loss: torch.Tensor) -> None:
    """Hooks each lookup that `loss` depends on. The hooks are freed with the graph."""
    pending = [] if loss.grad_fn is None else [loss.grad_fn]
    seen = {loss.grad_fn, None}
    while pending:
        node = pending.pop()
        kind = type(node).__name__
        if kind == "EmbeddingBackward0":
            node.register_prehook(_with_rows_summed)
        elif kind == "IndexBackward0":
            node.register_hook(_indexed_in_float32)
        elif kind in _GATHERS:
            node.register_hook(_again_in_float32)
        for source, _ in node.next_functions:
            if source not in seen:
                seen.add(source)
                pending.append(source)


def _with_rows_summed(grads: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Puts each row's sum into one of its entries, and zeros into the others.

    That way, no float32 copy of the whole table is needed.
    """
    (grad,) = grads
    if not _is_16_bit(grad):
        return None
    ids = private.looked_up_ids(private.running_node()).reshape(-1).contiguous()
    in_order, places = ids.sort()
    entries = grad.reshape(len(ids), grad.shape[-1]).float()
    sums = torch.zeros_like(entries).index_add(
        0, places[torch.searchsorted(in_order, ids)], entries
    )
    return (sums.to(grad.dtype).reshape(grad.shape),)


def _again_in_float32(results: tuple[Any, ...], grads: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if not _is_16_bit(results[0]):
        return None
    return (private.running_node()(grads[0].float()).to(results[0].dtype),)


def _indexed_in_float32(results: tuple[Any, ...], grads: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Redoes the gradient of `table[ids]` by hand, since its backward function takes no float32."""
    if not _is_16_bit(results[0]):
        return None
    ids = private.looked_up_ids(private.running_node())
    sums = torch.zeros_like(results[0].float())
    return (torch.ops.aten.index_put(sums, ids, grads[0].float(), True).to(results[0].dtype),)


def _is_16_bit(grad: torch.Tensor | None) -> bool:
    return grad is not None and formats.is_16_bit(grad.dtype)
