"""Tells an accumulating optimizer how many values each micro-batch's loss is the mean of.

A window then gives the gradient of one large batch, even if labels are ignored, values are masked
or weighted, or a batch is short. If the terms of a loss have different counts, the number of rows
is used instead.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, final

import keras
from keras import ops

from kerasmp._keras.interception import Stage
from kerasmp._keras.losses import Term, counting_values
from kerasmp.backend import inspector
from kerasmp.optimizers.loss_scale_optimizer import pending_of
from kerasmp.plan.model_optimizers import wrapped_optimizers
from kerasmp.step.pending import PendingLoss
from kerasmp.training.run import Listener, TrainingRun


def listen(model: keras.Model, run: TrainingRun) -> None:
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
    """Wraps the training step, and reports the count of its compiled loss to the optimizers.

    For any other loss, it reports the batch's rows.
    """

    model: keras.Model
    pending: tuple[PendingLoss, ...]

    def __call__(self, run: Callable[[], Any], data: Any) -> Any:
        arrays = (x for x in keras.tree.flatten(data) if inspector.is_dense(x) and len(x.shape))
        rows = next((ops.shape(array)[0] for array in arrays), 1)
        for each in self.pending:
            each.add_rows(rows)

        def on_terms(terms: list[Term | None]) -> None:
            weight = _weight([term or Term(rows, rows) for term in terms], rows)
            for each in self.pending:
                each.add_count(weight)

        with counting_values(self.model, on_terms):
            return run()


def _weight(terms: list[Term], rows: Any) -> Any:
    """Returns the one number by which a micro-batch's whole gradient is weighed.

    - If all terms have the same size and count, it is that count, which is exact.
    - If they have the same size but other counts, it is that size. Their counts may agree in the
      window's next batch, and the weights of one window must have the same unit.
    - Otherwise it is the number of rows.
    """
    if len(terms) < 2:
        return terms[0].count if terms else rows
    sizes = ops.stack([ops.cast(term.size, "float32") for term in terms])
    counts = ops.stack([ops.cast(term.count, "float32") for term in terms])
    if_sizes_agree = ops.where(ops.all(counts == counts[0]), counts[0], sizes[0])
    return ops.where(ops.all(sizes == sizes[0]), if_sizes_agree, ops.cast(rows, "float32"))
