"""Forecasts the peak memory of a training step without running it, and advises how to lower it.

The step is traced on shapes alone. JAX then compiles it and reads the compiler's plan; TensorFlow
and PyTorch follow each tensor from the op that makes it to the last that needs it.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, final

import keras
import numpy as np
from rich import filesize

from kerasmp._internal import formats
from kerasmp._keras import layer_tree
from kerasmp._keras.layer_tree import layer_paths
from kerasmp.analysis import footprint
from kerasmp.backend import Gradient, Tensor, backend, inspector
from kerasmp.plan import chunk_loss, layer_plan, recompute
from kerasmp.plan.layer_plan import LayerPlan, plan_of
from kerasmp.sandbox.batches import Batch
from kerasmp.sandbox.sandbox import built_sandbox
from kerasmp.sandbox.stand_ins import StandIns

_SAVINGS = {
    "kerasmp.recompute(model)": recompute.plan_for,
    "kerasmp.chunk_loss(model)": chunk_loss.plan_for,
}
_WORTHWHILE = 0.98  # A call that leaves more than this share of the peak is not advised.
# The search for the largest batch tries this many sizes. Each may take a compilation.
_REFINEMENTS = 4


@final
class Forecast:
    """Forecasts a step's memory for batches that are shaped like `batch`, but of any size.

    Attributes:
        held: The bytes that outlast a step, by their purpose.
    """

    def __init__(self, model: keras.Model, batch: Batch) -> None:
        self._sandbox = built_sandbox(model, batch)
        self._batch = batch
        self._sandbox.build_metrics(batch)
        self._layers = layer_paths(model)
        self.held = footprint.of_training(model)
        del self.held["lora"]
        self._gradients = self.held.pop("gradients")
        self._peaks: list[tuple[LayerPlan, int, int]] = []

    def parts(self, size: int) -> dict[str, int]:
        """Splits the peak for a batch size by purpose. Not all gradients need exist at the peak."""
        passing = self.peak(size) - sum(self.held.values())
        gradients = min(self._gradients, passing)
        return self.held | {"gradients": gradients, "lora": 0, "activations": passing - gradients}

    def peak(self, size: int) -> int:
        """Returns the peak for a batch size, under the plan that the model has now."""
        plan = plan_of(self._layers)
        known = [peak for *key, peak in self._peaks if key == [plan, size]]
        if known:
            return known[0]

        def sized(leaf: Any) -> keras.KerasTensor | None:
            if leaf is None:
                return None
            return keras.KerasTensor((size, *leaf.shape[1:]), formats.dtype_name(leaf.dtype))

        data = keras.tree.map_structure(sized, self._batch.data)
        given = [
            leaf for leaf in keras.tree.flatten(data) if leaf is not None and leaf.dtype != "string"
        ]
        with self._sandbox.for_tracing():
            passing = inspector.peak_bytes(self._step, data, self._sandbox.variables)
        self._peaks.append(
            (plan, size, sum(self.held.values()) + footprint.bytes_of(given) + passing)
        )
        return self._peaks[-1][2]

    def advice(self, size: int, memory: int) -> list[str]:
        """Returns advice for a step that does not fit, starting with what changes no result."""
        advice = list[str]()
        calls = list[str]()
        largest = self._largest(size, memory)
        with self._trying() as attempt:
            for call, plan_for in _SAVINGS.items():
                if attempt(plan_for, size):
                    calls.append(call)
            peak = self.peak(size)
            if calls:
                verb = "It fits" if peak <= memory else "It comes down"
                made = " and ".join(f"`{call}`" for call in calls)
                advice.append(f"{verb} with {made}: the peak is then {filesize.decimal(peak)}.")
            with_calls = self._largest(size, memory) if peak > memory else size
        advice.append(_batch_advice(size, largest, with_calls if calls else None))
        if not with_calls:
            advice += self._costlier_advice()
        return advice

    def _step(self, data: Any) -> tuple[list[Tensor], Any]:
        """Runs the step, and returns its gradients, which all exist at once, and its logs."""
        grads: list[Tensor] = []

        def keep(pairs: list[tuple[Gradient, Any]], _scale: float) -> None:
            grads.extend(backend.values_of(grad) for grad, _ in pairs if grad is not None)

        with StandIns(on_gradients=keep).replacing(self._sandbox.optimizers):
            logs = self._sandbox.train(Batch(data))
        return grads, logs

    @contextlib.contextmanager
    def _trying(self) -> Iterator[Callable[[Callable[..., LayerPlan], int], bool]]:
        """Yields a function that applies a plan, and keeps it if it lowers the peak."""

        def attempt(plan_for: Callable[..., LayerPlan], size: int) -> bool:
            before = plan_of(self._layers)
            peak = self.peak(size)
            # A `ValueError` means that this saving does not apply to the model.
            with contextlib.suppress(ValueError):
                layer_plan.apply(self._layers, plan_for(self._layers))
                if self.peak(size) < _WORTHWHILE * peak:
                    return True
            layer_plan.apply(self._layers, before)
            return False

        own = plan_of(self._layers)
        try:
            yield attempt
        finally:
            layer_plan.apply(self._layers, own)

    def _largest(self, too_large: int, memory: int) -> int:
        """Returns the largest batch size that was found to fit, or 0 if none does."""
        fits = 1
        if sum(self.held.values()) > memory or self.peak(fits) > memory:
            return 0
        for _ in range(_REFINEMENTS):
            if too_large - fits <= 1:
                break
            peaks = [self.peak(fits), self.peak(too_large)]
            guess = math.floor(np.interp(memory, peaks, [fits, too_large]))
            guess = min(max(guess, fits + 1), too_large - 1)
            if self.peak(guess) <= memory:
                fits = guess
            else:
                too_large = guess
        return fits

    def _costlier_advice(self) -> list[str]:
        """Returns the ways to save memory that, unlike `recompute`, change the results."""
        model = self._layers[layer_tree.ROOT]
        held = self.held
        advice = list[str]()
        weights = sum(math.prod(weight.shape) for weight in model.weights)
        if held["weights"] > 3 * weights:
            advice.append(
                '`kerasmp.convert(model, "float16")` halves the weights, their gradients and the '
                "activations."
            )
        state = held["slots"] + held["masters"]
        if state > 3 * weights:
            advice.append(
                "`kerasmp.wrap(kerasmp.CompactAdam(bits=8), master_weights=False)` needs 2 bytes "
                f"for each weight, where this optimizer takes {filesize.decimal(state)}."
            )
        if self._gradients > held["weights"] / 2:
            advice.append("With `enable_lora`, only small factors have gradients and a state.")
        elif held["weights"] > weights:
            advice.append('Loaded under `kerasmp.quantizing("int4")`, a weight takes half a byte.')
        return advice


def _batch_advice(size: int, largest: int, with_calls: int | None) -> str:
    text = (
        f"As it is, the largest batch that fits is {largest}."
        if largest
        else "As it is, no batch fits."
    )
    if with_calls is not None and largest < with_calls < size:
        text += f" With that, it is {with_calls}."
    best = max(largest, with_calls or 0)
    if 0 < best < size:
        steps = math.ceil(size / best)
        text += f" `gradient_accumulation_steps={steps}` in the optimizer makes up for it."
    return text
