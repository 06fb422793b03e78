"""Says why some of the benchmark's targets are missed, where the reason is known.

The benchmark prints such a reason below a result that has missed a target. The times in these
reasons were measured on the two CPU cores that `docs/performance.md` describes.
"""

from kerasmp.backend import devices
from kerasmp.cli.bench.timing import Result, misses

_ANY_BACKEND = None

# The reasons, by suite and backend.
_REASONS: dict[tuple[str, str | None], str] = {
    ("step", "torch"): (
        "Of 18.5 ms, the kernel took 7.6, the norms 3.3, the scaler and the log about 3.5, and "
        "unscaling 3.7. The kernel could unscale too, but it would then overwrite the caller's "
        "gradients."
    ),
    ("many", "jax"): (
        "A call that is passed the same 800 arrays, and does nothing with them, already took 0.85 "
        "of stock's time."
    ),
    ("many", "tensorflow"): (
        "Of 13.5 ms, passing the variables took 3.1. Most of the rest went into handling them one "
        "by one, and stacking them was no faster."
    ),
    ("demo", _ANY_BACKEND): (
        "So small a step is nearly all overhead. On PyTorch, the scaler, the log and the guard's "
        "undo are also small ops of their own."
    ),
    ("calls", _ANY_BACKEND): (
        "So small a step is nearly all overhead. Each `fit` reads the steps' outcomes from the "
        "device twice. Each `train_on_batch` reads them once, so that it can cure its batch before "
        "it returns."
    ),
    ("guard", _ANY_BACKEND): (
        "On JAX and PyTorch, the guard's undo and its polls of the device added up to 0.7 ms to a "
        "step."
    ),
    ("logger", _ANY_BACKEND): (
        "The logger added 0.11 ms to a step: 0.07 to read its values, and the rest to put them "
        "into the logs."
    ),
    ("activations", "torch"): (
        "On the transformer blocks, Keras's Python code is much of so small a step, and a "
        "recomputed block runs that code twice."
    ),
    ("activations", "tensorflow"): (
        "With `chunk_loss`, the backward pass repeats the product and the softmax."
    ),
}


def explain(suite: str, result: Result) -> None:
    """Adds the suite's known reason to the notes of a result that has missed a target."""
    has_missed = any(misses(each.ratio, each.target) for each in result.ratios)
    reason = _REASONS.get((suite, devices.name)) or _REASONS.get((suite, _ANY_BACKEND))
    if has_missed and reason:
        result.notes.append(f"A known reason for a miss in this suite, on two CPU cores: {reason}")
