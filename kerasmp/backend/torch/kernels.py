"""Computes norms, and runs Keras's Adam and SGD, with PyTorch's kernels for lists of tensors."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from kerasmp._keras.variables import scoped_values
from kerasmp.backend import slicing, stacking
from kerasmp.backend.interfaces.ops import AdamRule, FusedUpdate
from kerasmp.backend.torch import private


def norms(tensors: Sequence[torch.Tensor], factor: float) -> torch.Tensor:
    def times_factor(some: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        return some if factor == 1 else private.foreach_mul(some, factor)

    def one_by_one(some: list[torch.Tensor]) -> torch.Tensor:
        # On a CPU, `norm` runs on one core, and `dot` on all.
        flat = (times_factor([tensor.reshape(-1)])[0] for tensor in some)
        return torch.stack([torch.dot(values, values) for values in flat]).sqrt().float()

    def stacked(alike: list[torch.Tensor]) -> torch.Tensor:
        (rows,) = times_factor([torch.stack(alike).reshape(len(alike), -1)])
        return torch.linalg.vector_norm(rows, dim=1).float()

    if tensors[0].is_cpu:
        return stacking.measure(tensors, one_by_one, stacked)
    parts = (private.foreach_norm(times_factor(tensors[part])) for part in _parts(tensors))
    return torch.stack([norm for part in parts for norm in part]).float()


def update(work: FusedUpdate) -> None:
    """Updates float32 variables with PyTorch's fused Adam or SGD, set up to match Keras's rule."""
    rule = work.rule
    gate = work.only_if
    weights = scoped_values(work.weights)
    slots = [scoped_values(column) for column in zip(*work.slots, strict=True)]
    columns = [weights, work.grads, *slots], [work.factors, work.decays]
    (weights, all_grads, *slots), (factors, decays) = _in_pieces(*columns)
    options: dict[str, Any] = {"weight_decay": 0.0, "maximize": False}
    options["found_inf"] = None if gate is None else (~gate).float()
    decay = next((d for d in work.decays if d is not None), None)
    if decay is not None:
        kept = 1 - decay if gate is None else torch.where(gate, 1 - decay, 1.0)
    if isinstance(rule, AdamRule):
        # The kernel adds epsilon after its bias correction, while Keras adds it before. So the
        # kernel is told a step number so large that it corrects nothing. Keras's correction is
        # already in the step size.
        late = torch.full((), 1e30, device=weights[0].device)
        options |= {"lr": rule.step_size, "beta1": rule.beta_1, "beta2": rule.beta_2}
        options |= {"eps": float(rule.epsilon), "amsgrad": False}
    else:
        # Keras keeps its velocity in the weights' units, so the rate goes into the gradient.
        options |= {"lr": -1.0, "momentum": rule.momentum, "dampening": 0.0}
        options |= {"nesterov": bool(rule.nesterov and rule.momentum), "is_first_step": False}

    for part in _parts(weights):
        # The kernels could unscale too, but they would write that into the caller's gradients.
        grads = _multiplied(all_grads[part], factors[part], work.limit)
        if decay is not None:
            pairs = zip(weights[part], decays[part], strict=True)
            decayed = [weight for weight, own in pairs if own is not None]
            if decayed:
                private.foreach_mul_(decayed, kept)
        state = [column[part] for column in slots]
        if isinstance(rule, AdamRule):
            steps = [late for _ in grads]
            private.fused_adam_(weights[part], grads, *state, [], steps, **options)
        else:
            private.foreach_mul_(grads, -rule.rate)
            private.fused_sgd_(weights[part], grads, state[0] if state else [], **options)


def _in_pieces(tensors: list[Any], others: list[Any]) -> tuple[list[Any], list[Any]]:
    """Cuts large tensors into flat views, and repeats their entries in `others`.

    A large temporary copy would raise the peak of memory, and on a CPU cost more than the update.
    """
    weights = tensors[0]
    most = _most_at_once(tensors[0][0])
    if max(map(torch.numel, weights)) <= most:
        return tensors, others
    cut = [[tensor.reshape(-1).split(most) for tensor in column] for column in tensors]
    repeated = [[x for x, pieces in zip(c, cut[0], strict=True) for _ in pieces] for c in others]
    return [[piece for pieces in column for piece in pieces] for column in cut], repeated


def _multiplied(
    grads: Sequence[torch.Tensor], factors: Sequence[torch.Tensor], limit: float | None
) -> Sequence[torch.Tensor]:
    """Returns new float32 gradients, contiguous like the weights, as the kernels require."""
    products = private.foreach_mul(grads, factors[0] if factors[0] is factors[-1] else factors)
    if limit:
        private.foreach_clamp_min_(products, -limit)
        private.foreach_clamp_max_(products, limit)
    return [
        p if p.dtype is torch.float32 and p.is_contiguous() else p.float().contiguous()
        for p in products
    ]


def _parts(tensors: Sequence[torch.Tensor]) -> Iterator[slice]:
    most = _most_at_once(tensors[0])
    start = 0
    size = 0
    for stop, tensor in enumerate(tensors, 1):
        size += tensor.numel()
        if size >= most or stop == len(tensors):
            yield slice(start, stop)
            start = stop
            size = 0


def _most_at_once(tensor: torch.Tensor) -> int:
    return 2**18 if tensor.is_cpu else slicing.ACCELERATOR_SLICE
