"""Runs a model under a plan, and moves layers to float32 until it no longer raises.

The text of an error is never read. The model is known to run in float32, so any error is the
policy's fault.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from kerasmp._internal import formats
from kerasmp._keras import layer_tree
from kerasmp._keras.layer_tree import layer_paths
from kerasmp.backend import Tensor, inspector, structures
from kerasmp.backend.errors import catching
from kerasmp.plan import float32_rules, layer_plan, paying_layers
from kerasmp.plan.layer_plan import LayerPlan
from kerasmp.sandbox import calls
from kerasmp.sandbox.dataflow import Flow, ModelCall


class DtypeMismatch(NamedTuple):
    """Describes one thing that did not work in 16 bits, and how it was fixed.

    Attributes:
        path: The layer at fault.
        cause: "call" if a layer raised, "step" if code outside all layers did, or "loss" if a layer
            added a 16-bit loss.
        error: What was raised, if anything was.
        moved: The layers that were moved to float32 for it.
    """

    path: str
    cause: str
    error: Exception | None
    moved: list[str]


def resolve(
    layers: layer_tree.Layers, plan: LayerPlan, flow: Flow, model_calls: Iterable[ModelCall]
) -> tuple[LayerPlan, list[DtypeMismatch]]:
    """Returns a plan under which all the calls work, and the mismatches that it had to fix.

    Call it inside `layer_plan.experimenting`. It leaves the returned plan in force there.
    """
    layer_plan.try_out(layers, plan)
    resolver = _Resolver(layers, plan, flow)
    for model_call in model_calls:
        resolver.resolve(model_call)
    return resolver.plan, resolver.mismatches


class _Resolver:
    def __init__(self, layers: layer_tree.Layers, plan: LayerPlan, flow: Flow) -> None:
        self.plan = plan
        self.mismatches: list[DtypeMismatch] = []
        self._layers = layers
        self._flow = flow
        # Only a plan of the planner's, whose layers have reasons, gets casts of results. Policies
        # that the user has set by hand get none.
        self._casts_results = plan.settings[layer_tree.ROOT].reason is not None
        self._depth = 0
        self._guess_size = 1
        # This has the layer that made each 16-bit result, by the tensor's id, oldest first.
        self._makers: dict[int, str] = {}
        # These layers made the 16-bit results that the outermost layer returned.
        self._results: list[str] = []
        self._narrow_losses: list[str] = []

    def resolve(self, model_call: ModelCall) -> None:
        while True:
            self._makers = {}
            self._results = []
            self._narrow_losses = []
            with catching() as outcome:
                model_call(lambda: calls.hooked(self._layers, self._call, self._on_loss))
            if self._resolve_losses():
                continue
            if outcome.error is None:
                return
            if not self._resolve_step(outcome.error):
                raise outcome.error

    def _call(self, path: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Calls a layer. If it raises, this moves a layer to float32 and calls it again."""
        self._depth += 1
        try:
            with catching() as outcome:
                outputs = call(*args, **kwargs)
            if outcome.error:
                if not self._move(path, "call", outcome.error, self._candidates(path)):
                    raise outcome.error
                # The layer is called again right here. To restart the model for each such layer
                # would take quadratic time.
                outputs = self._layers[path](*args, **kwargs)
        finally:
            self._depth -= 1
        for tensor in structures.floats_in(outputs):
            if formats.is_16_bit(tensor.dtype):
                maker = self._makers.setdefault(inspector.tensor_id(tensor), path)
                if not self._depth:
                    self._results.append(maker)
        return outputs

    def _candidates(self, path: str) -> Iterator[Iterable[str]]:
        """Yields ever larger guesses at the layers to move when this layer has raised.

        The guesses are the layer itself, the children whose results it mixes with float32, and
        everything inside it.
        """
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
            attempts: list[Iterable[str]] = [[path]]
            if not is_penalty:
                attempts.append(makers)
            attempts.append(self._inside(path))
            moved |= self._move(path, "loss", None, attempts)
        return moved

    def _resolve_step(self, error: Exception) -> bool:
        """Moves layers for an error outside all layers, and says whether any were left to move.

        First come the layers whose results the step was given. After those come the layers that ran
        last, twice as many each time.
        """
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
        """Moves the first of the attempts that has a 16-bit layer, and says whether one had."""
        reason = "adds a loss" if cause == "loss" else "needs float32"
        for attempt in attempts:
            moved = list(filter(self.plan.is_narrow, dict.fromkeys(attempt)))
            if moved:
                self.plan = self.plan.keeping(dict.fromkeys(moved, reason))
                if self._casts_results:
                    self.plan = paying_layers.with_result_casts(self._layers, self._flow, self.plan)
                layer_plan.try_out(self._layers, self.plan)
                self.mismatches.append(DtypeMismatch(path or moved[0], cause, error, moved))
                return True
        return False

    def _inside(self, path: str) -> list[str]:
        inside = set(map(id, layer_paths(self._layers[path]).values()))
        return [p for p, layer in self._layers.items() if id(layer) in inside]
