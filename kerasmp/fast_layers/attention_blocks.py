"""Computes attention for one block of queries at a time, so the whole scores never exist.

A query's result does not depend on the other queries. So a loop can attend block by block. The
backward pass can do the same, and compute each block's scores again. That backward pass must be
written by hand, since a framework would keep the scores of all blocks for its own.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from keras import ops

from kerasmp.backend import Tensor, backend, inspector, layer_kernels, trainer
from kerasmp.backend.interfaces.training import Results, Tensors

# Up to this many queries by this many keys, the scores are computed whole.
SHORT = 1024
# A block has at most this many queries.
BLOCK = 256


class Operands(NamedTuple):
    """Holds the tensors of one attention, or of one block of its queries.

    The first three have the axes (batch, position, head, feature). The others are None, or have the
    axes (batch, head, query, key), each of which may have the length 1.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None = None
    mask: Tensor | None = None
    query_noise: Tensor | None = None
    key_noise: Tensor | None = None


Attend = Callable[[Operands], Tensor]

_DIFFERENTIABLE = "query", "key", "value", "bias"


def may_be_long(query: Tensor, key: Tensor) -> bool:
    """Says whether the whole scores are large, or have a size that is not known yet."""
    queries = query.shape[1]
    keys = key.shape[1]
    if queries is not None and queries <= BLOCK:
        return False
    return queries is None or keys is None or queries * keys > SHORT**2


def are_long_scores(shape: Any) -> bool:
    """Says whether a product of that shape is as large as the scores that blocks would avoid."""
    lengths = [length or 1 for length in shape or ()]
    if len(lengths) > 2:  # The first axis has the batch, and on PyTorch the heads too.
        lengths = sorted(lengths[1:])[-2:]
    return len(lengths) == 2 and min(lengths) > BLOCK and lengths[0] * lengths[1] > SHORT**2


def with_four_axes(x: Tensor) -> Tensor:
    """Adds leading axes to a mask or a bias, as broadcasting would. None stays None."""
    if x is None:
        return None
    new_axes = (None,) * (4 - len(x.shape))
    return x[new_axes]


def with_causal_mask(operands: Operands, positions: Tensor) -> Operands:
    """Returns the operands with a mask that also hides the keys after each query's position."""
    keys = ops.arange(ops.shape(operands.key)[1], dtype="int32")
    mask = (positions[:, None] >= keys)[None, None]
    return operands._replace(mask=mask if operands.mask is None else operands.mask & mask)


def in_blocks(attend: Attend, operands: Operands, is_causal: bool) -> Tensor:
    """Returns `attend(operands)`, computed in blocks. `attend` must use no other tensors."""
    given = {name: tensor for name, tensor in operands._asdict().items() if tensor is not None}
    floats = [name for name in given if name in _DIFFERENTIABLE]
    constants = [name for name in given if name not in _DIFFERENTIABLE]
    loop = _Loop(attend, [*floats, *constants], is_causal)
    results = layer_kernels.with_short_backward(
        loop.forward,
        loop.backward,
        [given[name] for name in floats],
        [given[name] for name in constants],
    )
    return results[0]


class _Blocks:
    """Cuts the queries into `count` blocks of `rows`. The last block may repeat the last query."""

    def __init__(self, whole: Operands) -> None:
        self.length = ops.shape(whole.query)[1]
        keys = ops.shape(whole.key)[1]
        self.count = (self.length + BLOCK - 1) // BLOCK
        if not (isinstance(self.length, int) and isinstance(keys, int)):
            is_short = ops.cast(self.length, "float32") * ops.cast(keys, "float32") <= SHORT**2
            self.count = ops.where(is_short, 1, self.count)
        self.rows = (self.length + self.count - 1) // self.count

    def positions(self, number: Any) -> Tensor:
        return ops.arange(self.rows, dtype="int32") + number * self.rows

    def taken(self, x: Tensor, axis: int, number: Any) -> Tensor:
        """Returns that block's part of a tensor, which has the queries along `axis`."""
        last = ops.shape(x)[axis] - 1
        return ops.take(x, ops.minimum(self.positions(number), last), axis)

    def empty_stack(self, shape: Any, axis: int, dtype: Any, earlier: Tensor) -> Tensor:
        """Returns zeros with room for all blocks of a tensor, allocated only after `earlier`."""
        stack = [self.count, *shape[:axis], self.rows, *shape[axis + 1 :]]
        return layer_kernels.zeros_after(earlier, stack, dtype)

    def joined(self, stacked: Tensor, axis: int) -> Tensor:
        """Turns the blocks, stacked along the first axis, into one tensor."""
        shape = list(ops.shape(stacked)[1:])
        shape[axis] = self.count * self.rows
        whole = ops.reshape(ops.moveaxis(stacked, 0, axis), shape)
        leading = (slice(None),) * axis
        return whole[(*leading, slice(self.length))]


class _Loop(NamedTuple):
    """Runs the forward and the backward loop. `names` says which operand each tensor is."""

    attend: Attend
    names: list[str]
    is_causal: bool

    def forward(self, floats: Tensors, constants: Tensors) -> Results:
        whole = Operands(**dict(zip(self.names, [*floats, *constants], strict=True)))
        blocks = _Blocks(whole)

        def advance(stacks: Tensors, number: Any) -> Results:
            outputs = self.attend(self._block(whole, blocks, number))
            return [_with_block(stacks[0], number, outputs)], []

        shape = *ops.shape(whole.query)[:3], ops.shape(whole.value)[3]
        stack = blocks.empty_stack(shape, 1, whole.query.dtype, whole.query)
        (stack,), _ = trainer.scan(advance, [stack], blocks.count)
        return [blocks.joined(stack, 1)], []

    def backward(self, floats: Tensors, constants: Tensors, _: Tensors, grads: Tensors) -> Tensors:
        """Returns the operands' gradients, computing each block's scores again in turn."""
        whole = Operands(**dict(zip(self.names, [*floats, *constants], strict=True)))
        blocks = _Blocks(whole)
        names = self.names[: len(floats)]
        axes = _query_axes(whole)

        def start(name: str) -> Tensor:
            """Returns zeros for an operand's gradient.

            An operand with a part for each query gets a stack of blocks. One that all queries share
            gets a float32 sum over the blocks.
            """
            operand = getattr(whole, name)
            if name in axes:
                return blocks.empty_stack(ops.shape(operand), axes[name], operand.dtype, grads[0])
            return layer_kernels.zeros_after(grads[0], ops.shape(operand), "float32")

        def advance(totals: Tensors, number: Any) -> Results:
            block = self._block(whole, blocks, number)
            is_repeated = blocks.positions(number)[:, None, None] >= blocks.length
            grad = blocks.taken(grads[0], 1, number)
            grad = backend.where(is_repeated, ops.zeros_like(grad), grad)

            def attend(tensors: Tensors) -> Results:
                return [self.attend(block._replace(**dict(zip(names, tensors, strict=True))))], []

            def added(name: str, total: Tensor, part: Tensor) -> Tensor:
                if name in axes:
                    return _with_block(total, number, part)
                return total + ops.cast(part, "float32")

            # If the key and the value are one tensor, each must still get its own gradient.
            sources = [inspector.identity(getattr(block, name)) for name in names]
            parts, _ = trainer.vjp(attend, sources, [grad])
            return list(map(added, names, totals, parts)), []

        def finish(name: str, total: Tensor) -> Tensor:
            if name in axes:
                return blocks.joined(total, axes[name])
            return ops.cast(total, getattr(whole, name).dtype)

        totals, _ = trainer.scan(advance, list(map(start, names)), blocks.count)
        return list(map(finish, names, totals))

    def _block(self, whole: Operands, blocks: _Blocks, number: Any) -> Operands:
        axes = _query_axes(whole).items()
        parts = {name: blocks.taken(getattr(whole, name), axis, number) for name, axis in axes}
        block = whole._replace(**parts)
        return with_causal_mask(block, blocks.positions(number)) if self.is_causal else block


def _with_block(stack: Tensor, number: Any, block: Tensor) -> Tensor:
    return ops.scatter_update(stack, ops.reshape(number, (1, 1)), block[None])


def _query_axes(operands: Operands) -> dict[str, int]:
    """Returns the operands that differ from query to query, with the axis in which they do."""
    axes = {"query": 1}
    for name in ("bias", "mask", "query_noise"):
        tensor = getattr(operands, name)
        if tensor is not None and tensor.shape[2] != 1:
            axes[name] = 2
    return axes
