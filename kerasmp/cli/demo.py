"""Trains on handwritten digits in float32, stock mixed precision and kerasmp.

Each trains twice: undisturbed, and with a fault that the demo plants.
"""

import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
from absl import flags

from kerasmp._internal import files, plotting, tables, validation
from kerasmp._internal.progress import progress_line
from kerasmp.backend import hardware
from kerasmp.cli import digits
from kerasmp.optimizers.unwrapping import inner_of
from kerasmp.policy import NAMES, Policy

ARGUMENTS = ()

_STEPS_AN_EPOCH = 21
_GROWTH = 2**17


class _TrainingResult(NamedTuple):
    """The results of one training run."""

    # The accuracy on the test images after each epoch.
    accuracy: list[float]
    updates: int
    # The median time of a step.
    seconds: float
    # The steps at which the guard made a cure.
    cures: list[int]


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("policy", "mixed_float16", "The policy to compare.", flag_values=values)
    flags.DEFINE_integer("epochs", 20, "Passes over the data.", flag_values=values)
    flags.DEFINE_string("plot", "kerasmp_demo.png", "Where to save the plot.", flag_values=values)


def run(values: flags.FlagValues) -> int:
    epochs = validation.count("epochs", values.epochs)
    policy = Policy(validation.one_of("policy", values.policy, NAMES)).name
    data = digits.load()
    steps = epochs * _STEPS_AN_EPOCH
    plotting.require("`kerasmp demo`")
    contenders = {
        "float32": ("float32", False),
        f"{policy}, stock Keras": (policy, False),
        f"{policy}, kerasmp": (policy, True),
    }
    fault_at = steps // 5
    with files.replacing(values.plot) as draft, warnings.catch_warnings():
        plotting.require_format(draft)
        # The demo's last lines already say that.
        warnings.filterwarnings("ignore", "This CPU emulates")
        print("A healthy run.")
        healthy = {name: _train(name, *how, data, epochs, None) for name, how in contenders.items()}
        print(
            f"\nThe same with a PLANTED FAULT: at step {fault_at}, the weights of the layer 'wide' "
            f"grow {_GROWTH:,}-fold.\nThe norm behind it hides that from float32, as in many "
            "pretrained models."
        )
        faulty = {
            name: _train(name, *how, data, epochs, fault_at) for name, how in contenders.items()
        }
        _figure(healthy, faulty, fault_at).savefig(draft, dpi=110)

    header = ["", "Healthy: accuracy", "Step", "With the fault: accuracy", "Updates"]
    rows = [
        [
            name,
            f"{good.accuracy[-1]:.1%}",
            f"{good.seconds * 1e3:.1f} ms",
            f"{faulty[name].accuracy[-1]:.1%}",
            f"{faulty[name].updates} of {steps}",
        ]
        for name, good in healthy.items()
    ]
    print(f"\n{tables.as_text(header, rows, right=range(1, 5))}\n")
    print(f"{hardware.fastest_policy()[1]} 16 bits are faster only on hardware that")
    print("supports them, and in a larger model: `kerasmp compare` measures your own.")
    print(f"The runs are plotted in {values.plot}.")
    return 0


def _train(
    name: str,
    policy: str,
    is_ours: bool,
    data: Sequence[digits.Split],
    epochs: int,
    fault_at: int | None,
) -> _TrainingResult:
    keras.utils.set_random_seed(0)
    model = digits.classifier(policy, is_ours=is_ours)
    with progress_line(name) as show:
        watcher = _Watcher(show, fault_at)
        history = model.fit(
            *data[0],
            batch_size=digits.BATCH,
            epochs=epochs,
            validation_data=data[1],
            validation_batch_size=len(data[1][0]),
            callbacks=[watcher],
            verbose=0,
        ).history
    print(f"  {name}: loss {history['loss'][-1]:.4f}")
    incidents = model.optimizer.guard.incidents if is_ours else []
    cures = [incident.step for incident in incidents if incident.kind == "precision"]
    return _TrainingResult(
        history["val_accuracy"],
        int(inner_of(model.optimizer).iterations.numpy()),
        statistics.median(watcher.seconds),
        cures,
    )


class _Watcher(keras.callbacks.Callback):
    """Times the steps, shows the progress, and plants the fault."""

    def __init__(self, show: Callable[[str], None], fault_at: int | None) -> None:
        super().__init__()
        self.seconds: list[float] = []
        self._show = show
        self._fault_at = fault_at
        self._start = 0.0

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if len(self.seconds) == self._fault_at:
            for weight in self.model.get_layer("wide").weights:
                weight.assign(keras.ops.cast(weight, "float32") * _GROWTH)
        self._start = time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.seconds.append(time.perf_counter() - self._start)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._show(f"epoch {epoch + 1} of {self.params['epochs']}, loss {logs['loss']:.4f}")


def _figure(
    healthy: dict[str, _TrainingResult], faulty: dict[str, _TrainingResult], fault_at: int
) -> Any:
    figure = plotting.new_figure(9, 3.4, "`kerasmp demo`")
    left, right = figure.subplots(1, 2, sharey=True)
    styles = [("silver", 5.0), ("tab:red", 1.5), ("tab:blue", 1.5)]
    for panel, runs, title in (
        (left, healthy, "Healthy"),
        (right, faulty, "With the planted fault"),
    ):
        for (name, run), (colour, width) in zip(runs.items(), styles, strict=True):
            steps = [_STEPS_AN_EPOCH * (epoch + 1) for epoch in range(len(run.accuracy))]
            panel.plot(
                steps, run.accuracy, ".-", color=colour, linewidth=width, markersize=3, label=name
            )
        panel.set(title=title, xlabel="step", xlim=(0, None), ylim=(0, 1.03))
        panel.grid(alpha=0.25)
    right.axvline(fault_at, color="tab:orange", linewidth=5, alpha=0.35, label="fault")
    for step in (step for run in faulty.values() for step in run.cures):
        right.axvline(step, color="tab:green", linestyle="--", linewidth=1.2, label="cure")
    left.set_ylabel("test accuracy")
    right.legend(loc="center right", fontsize="small")
    return figure
