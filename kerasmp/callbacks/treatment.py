"""Changes a model's layers' policies in the middle of `fit`, and can take that back."""

from collections.abc import Callable, Iterable
from typing import final

import keras

from kerasmp._internal import formats, keras_private, validation
from kerasmp.backend import hardware
from kerasmp.conversion import convert, layer_paths, narrowing, probes, storage
from kerasmp.conversion.assignment import Assignment, policy_of
from kerasmp.conversion.batches import Batch
from kerasmp.conversion.sandbox import Sandbox
from kerasmp.diagnosis.report import Report
from kerasmp.diagnosis.verdict import Cure


@final
class Treatment:
    """The changes for one incident. `retrace` makes `fit` use the present policies."""

    def __init__(self, model: keras.Model, retrace: Callable[[], None]) -> None:
        self.keep_float32: list[str] = []
        self._model = model
        self._retrace = retrace
        self._assignment = Assignment(model)
        self._before = self._dtypes()
        self._stored = [(w, w.dtype) for w in storage.narrow_weights(self._assignment.layers)]
        self._is_pure = formats.is_16_bit(policy_of(model))

    def follow(self, report: Report, cure: Cure | None, batch: Batch) -> bool:
        """Applies a diagnosis's cure. False if that changes nothing."""
        policy = formats.mixed_policy(report.policy)
        stays = cure and (cure.policy == "float32" or not hardware.has_bfloat16())
        if stays and cure and cure.policy != policy:
            cure = Cure(policy, report.keep_float32) if report.keep_float32 else None
        return cure is not None and self._apply(cure, batch)

    def keep_also(self, paths: Iterable[str], batch: Batch) -> bool:
        layers = self._assignment.layers
        wide = [p for p in layers if not self._assignment.is_narrow(p)]
        keep = [p for p in (*wide, *paths) if not keras_private.is_graph(layers[p])]
        return self._apply(Cure(formats.mixed_policy(policy_of(self._model)), keep), batch)

    def undo(self) -> None:
        is_changed = self._dtypes() != self._before or any(w.dtype != d for w, d in self._stored)
        self._assignment.undo()
        if is_changed:
            storage.store(self._model, self._stored)
            self._publish()

    def in_words(self, subject: str | None) -> str:
        """What has changed. `subject` is the layer that the sentence before was about."""
        now = self._dtypes()
        changed = [path for path, dtype in now.items() if dtype != self._before[path]]
        if any(now[path] == "bfloat16" for path in changed):
            return "Nothing would be left in float16, so the model now computes in bfloat16."
        if not changed:
            return "Those weights are now float32."
        others = [path for path in changed if path != subject]
        if subject not in changed:
            return f"Now in float32: {validation.listed(others)}."
        return f"It now computes in float32{f', with {validation.listed(others)}' * bool(others)}."

    def _apply(self, cure: Cure, batch: Batch) -> bool:
        assignment, before = self._assignment, self._dtypes()
        layers, sandbox = assignment.layers, Sandbox(self._model)
        kept, written = layer_paths.matching(layers, cure.keep_float32), set[int]()
        with storage.as_float32(layers, copied=sandbox.has_own_step):
            assignment.set_float32()
            survey = probes.survey_as_without_x(sandbox, layers, batch)[0]
            convert.set_mixed(assignment, cure.policy, survey, kept)
            if sandbox.has_own_step and self._stored:
                sandbox.prepare_step(batch)
                written = narrowing.written_by_step(sandbox, batch, [w for w, _ in self._stored])
        # A cure only widens, which `undo` can take back.
        fitting = set(map(id, storage.narrow_weights(layers))) - written
        storage.store(
            self._model, [(w, "float32") for w, _ in self._stored if id(w) not in fitting]
        )
        if self._is_pure:
            narrowing.make_pure(assignment)
        self.keep_float32 = cure.keep_float32
        if is_changed := self._dtypes() != before or bool(written):
            self._publish()
        return is_changed

    def _publish(self) -> None:
        # It would drop the function that `fit` is using.
        with keras_private.patched(self._model, train_function=self._model.train_function):
            convert.publish(self._assignment)
        self._retrace()

    def _dtypes(self) -> dict[str, str]:
        layers = self._assignment.layers.items()
        return {path: x.compute_dtype for path, x in layers if not keras_private.is_graph(x)}
