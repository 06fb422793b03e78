"""In `fit`, tells an accumulating optimizer how many values each micro-batch's loss is a mean of.

A window then gives the gradient of one large batch, although labels are ignored, values are masked
or weighted, or a batch is short.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, final

import keras
from keras import ops

from kerasmp._keras.interception import Stage
from kerasmp._keras.losses import counting_values
from kerasmp.backend import inspector
from kerasmp.optimizers.loss_scale_optimizer import pending_of
from kerasmp.plan.model_optimizers import wrapped_optimizers
from kerasmp.step.pending import PendingLoss
from kerasmp.training.run import Listener, Run


def listen(model: keras.Model, run: Run) -> None:
    accumulating = (
        o
        for o in wrapped_optimizers(model, walks=False)
        if o.inner_optimizer.gradient_accumulation_steps
    )
    counter = _Counter(model, tuple(map(pending_of, accumulating)))
    step = (Stage.COUNT, counter) if counter.pending else None
    run.listen(_Counter, Listener(step=step, on_recompile=functools.partial(listen, model, run)))


@final
@dataclasses.dataclass(frozen=True)
class _Counter:
    """A `StepWrapper`. The batch's rows count for a loss that is not the compiled one."""

    model: keras.Model
    pending: tuple[PendingLoss, ...]

    def __call__(self, run: Callable[[], Any], data: Any) -> Any:
        arrays = (x for x in keras.tree.flatten(data) if inspector.is_dense(x) and len(x.shape))
        rows = next((ops.shape(array)[0] for array in arrays), 1)
        for each in self.pending:
            each.add_rows(rows)

        def on_count(count: Any) -> None:
            for each in self.pending:
                each.add_count(rows if count is None else count)

        with counting_values(self.model, on_count):
            return run()
