"""Runs a model, and moves to float32 whatever fails in 16 bits, until it runs.

No error's text is read: the model runs in float32, so any error is the policy's.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from kerasmp._internal import formats
from kerasmp._keras import layer_tree
from kerasmp._keras.layer_tree import layer_paths
from kerasmp.backend import Tensor, inspector, structures
from kerasmp.backend.failures import catching
from kerasmp.plan import float32_rules, layer_plan, paying_layers
from kerasmp.plan.layer_plan import LayerPlan
from kerasmp.sandbox import calls
from kerasmp.sandbox.dataflow import Flow, Probe


class Failure(NamedTuple):
    """One thing that did not work, and the layers that were moved to float32 for it."""

    path: str
    cause: str  # "call", "step" (outside all layers), or "loss" for a 16-bit added loss.
    error: Exception | None
    moved: list[str]


def resolve(
    layers: layer_tree.Layers, plan: LayerPlan, flow: Flow, probes: Iterable[Probe]
) -> tuple[LayerPlan, list[Failure]]:
    """Returns a plan under which the probes run, and what failed before. It is called inside
    `layer_plan.experimenting`, and leaves that plan tried out."""
    layer_plan.try_out(layers, plan)
    resolver = _Resolver(layers, plan, flow)
    for probe in probes:
        resolver.resolve(probe)
    return resolver.plan, resolver.failures


class _Resolver:
    def __init__(self, layers: layer_tree.Layers, plan: LayerPlan, flow: Flow) -> None:
        self.plan = plan
        self.failures: list[Failure] = []
        self._layers = layers
        self._flow = flow
        # The planner's layers have their reasons. A user's own policies get no casts of ours.
        self._casts_results = plan.settings[layer_tree.ROOT].reason is not None
        self._depth = 0
        self._guess_size = 1
        self._makers: dict[int, str] = {}  # Of each 16-bit result, in the order of their making.
        self._results: list[str] = []  # The makers of those that left the outermost layer.
        self._narrow_losses: list[str] = []

    def resolve(self, probe: Probe) -> None:
        while True:
            self._makers = {}
            self._results = []
            self._narrow_losses = []
            with catching() as outcome:
                probe(lambda: calls.hooked(self._layers, self._call, self._on_loss))
            if self._resolve_losses():
                continue
            if outcome.error is None:
                return
            if not self._resolve_step(outcome.error):
                raise outcome.error

    def _call(self, path: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._depth += 1
        try:
            with catching() as outcome:
                outputs = call(*args, **kwargs)
            if outcome.error:
                if not self._move(path, "call", outcome.error, self._suspects(path)):
                    raise outcome.error
                # At once, since to start again for each such layer would take quadratic time.
                outputs = self._layers[path](*args, **kwargs)
        finally:
            self._depth -= 1
        for tensor in structures.floats_in(outputs):
            if formats.is_16_bit(tensor.dtype):
                maker = self._makers.setdefault(inspector.tensor_id(tensor), path)
                self._results += [] if self._depth else [maker]
        return outputs

    def _suspects(self, path: str) -> Iterator[Iterable[str]]:
        """The layer that raised, then the children whose results it mixes, then all inside it."""
        yield [path]
        yield float32_rules.first_clash(self._flow, path, self.plan.is_narrow)
        yield self._inside(path)

    def _on_loss(self, path: str, loss: Tensor) -> None:
        if formats.is_16_bit(loss.dtype):
            self._narrow_losses.append(path)

    def _resolve_losses(self) -> bool:
        moved = False
        for path in dict.fromkeys(self._narrow_losses):
            makers = float32_rules.makers(self._layers, self._flow.losses[path])
            is_penalty = self._layers[path].activity_regularizer is not None
            attempts = [[path], *([] if is_penalty else [makers]), self._inside(path)]
            moved |= self._move(path, "loss", None, attempts)
        return moved

    def _resolve_step(self, error: Exception) -> bool:
        """The layers whose results the step was given; or else the last that ran, ever more."""
        latest = [*reversed(self._makers.values()), *self._layers]
        narrow = list(filter(self.plan.is_narrow, dict.fromkeys(latest)))
        self._guess_size *= 2
        return self._move(None, "step", error, [self._results, narrow[: self._guess_size // 2]])

    def _move(
        self,
        path: str | None,
        cause: str,
        error: Exception | None,
        attempts: Iterable[Iterable[str]],
    ) -> bool:
        """Makes the first attempt that changes anything. False if none does."""
        reason = "adds a loss" if cause == "loss" else "needs float32"
        for attempt in attempts:
            moved = list(filter(self.plan.is_narrow, dict.fromkeys(attempt)))
            if moved:
                self.plan = self.plan.keeping(dict.fromkeys(moved, reason))
                if self._casts_results:
                    self.plan = paying_layers.with_result_casts(self._layers, self._flow, self.plan)
                layer_plan.try_out(self._layers, self.plan)
                self.failures.append(Failure(path or moved[0], cause, error, moved))
                return True
        return False

    def _inside(self, path: str) -> list[str]:
        inside = set(map(id, layer_paths(self._layers[path]).values()))
        return [p for p, layer in self._layers.items() if id(layer) in inside]
