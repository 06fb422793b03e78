"""In `fit`, tells an accumulating optimizer how many values each micro-batch's loss is a mean of.

A window then gives the gradient of one large batch, although labels are ignored, values are masked
or weighted, or a batch is short. Where the terms of a loss have different counts, rows count.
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

        def on_terms(terms: list[Term | None]) -> None:
            weight = _weight([term or Term(rows, rows) for term in terms], rows)
            for each in self.pending:
                each.add_count(weight)

        with counting_values(self.model, on_terms):
            return run()


def _weight(terms: list[Term], rows: Any) -> Any:
    """Returns the count that all terms share, or else a measure of the batch's rows.

    One number weighs the whole gradient, so a count that is right for only some terms would make
    the others wrong. Terms of one size may share their count in one batch and not in the next.
    Their size then stands for the rows, so that the weights of a window have one unit.
    """
    if len(terms) == 1:
        return terms[0].count
    weight = ops.cast(rows, "float32")
    sizes, counts = [term.size for term in terms], [term.count for term in terms]
    is_shared: Any = True
    for numbers in (sizes, counts) if terms else ():
        values = ops.stack([ops.cast(number, "float32") for number in numbers])
        is_shared = ops.logical_and(is_shared, ops.all(values == values[0]))
        weight = ops.where(is_shared, values[0], weight)
    return weight
