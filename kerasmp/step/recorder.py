"""Writes the scalars that a user records in a step to the step log."""

from typing import Any, final

from keras import ops

from kerasmp.backend import Tensor, backend, trainer
from kerasmp.backend.replicas import Shards
from kerasmp.step.step_log import Latest, Row, StepLog

_RESERVED = frozenset({*Row._fields, *Latest._fields, "param_norm"} - {"position", "bad_loss"})
_NO_TRACE = object()


@final
class ScalarRecorder:
    """Assigns each recorded scalar to its step, whether it comes before `apply` or after it.

    The first use of a name shows which it is.
    """

    def __init__(self, log: StepLog) -> None:
        self._log = log
        self._follows_apply: dict[str, bool] = {}
        self._just_applied_in: Any = _NO_TRACE
        self._state_is_gone = False
        # In a stateless step, values wait here until `stateless_apply` has the log's variables.
        self._held: dict[str, Tensor] = {}

    def note_new_step(self) -> None:
        self._just_applied_in = _NO_TRACE

    def note_applied(self, *, stateless: bool) -> None:
        self._just_applied_in = trainer.current_trace()
        self._state_is_gone = stateless

    def record(self, scalars: dict[str, Any]) -> None:
        values = {name: _scalar(name, value) for name, value in scalars.items()}
        after = self._just_applied_in is trainer.current_trace()
        late = [name for name in values if self._follows_apply.get(name, after)]
        if late and trainer.is_stateless and self._state_is_gone:
            raise NotImplementedError(
                "`stateless_apply` has already returned this step's state, so nothing can be added "
                f"to it. Received: {', '.join(late)}. Call `record` before `stateless_apply`."
            )
        for name in list(values):
            if trainer.is_stateless and name not in late:
                self._log.register(name)
                self._held[name] = values.pop(name)
            self._follows_apply.setdefault(name, after)
        self._write(values)

    def write_held(self) -> None:
        held = self._held
        self._held = {}
        self._write({name: value for name, value in held.items() if trainer.is_usable(value)})

    def _write(self, values: dict[str, Tensor]) -> None:
        replicas = self._log.replicas

        def write(shards: Shards) -> None:
            for name, total in zip(values, replicas.sum(shards)[0], strict=True):
                mean = replicas.mean_over_processes(total / replicas.count)
                self._log.record(name, mean, for_last_step=self._follows_apply[name])

        if values:
            replicas.together(write, list(values.values()))


def _scalar(name: str, value: Any) -> Tensor:
    if name in _RESERVED:
        raise ValueError(
            f"`record` cannot take the name {name!r}, which the logger has a column for. "
            f"Choose another, such as `my_{name}`."
        )
    value = backend.vector([value]) if isinstance(value, int | float) else value
    tensor = None if isinstance(value, str | None) else ops.convert_to_tensor(value)
    if tensor is None or any(size not in (1, None) for size in tensor.shape or ()):
        got = repr(value) if tensor is None else f"a tensor of shape {tuple(tensor.shape)}"
        raise ValueError(
            f"`record` takes numeric scalars. Received for `{name}`: {got}. "
            "Reduce it to one number first, with `keras.ops.mean` for example."
        )
    return ops.stop_gradient(ops.reshape(ops.cast(tensor, "float32"), ()))
