"""Counts the memory that training will hold between steps, without allocating it."""

import math
from collections.abc import Iterable

import keras
import numpy as np

from kerasmp._internal import formats
from kerasmp._keras.layer_tree import layer_paths
from kerasmp._keras.layers import own_weights
from kerasmp._keras.optimizers import accumulator_slots, parts_of, unbuilt_like
from kerasmp._keras.records import record_of
from kerasmp._keras.variables import without_values
from kerasmp.backend import Variable
from kerasmp.optimizers.loss_scale_optimizer import LossScaleOptimizer, options_of
from kerasmp.optimizers.unwrapping import inner_of
from kerasmp.plan import model_optimizers
from kerasmp.step import ema, master_weights


def bytes_of(variables: Iterable[Variable], dtype: str | None = None) -> int:
    return sum(math.prod(v.shape) * np.dtype(dtype or v.dtype).itemsize for v in variables)


def of_training(model: keras.Layer) -> dict[str, int]:
    """Returns the bytes that training will hold, by their purpose.

    The result is empty unless the model is built and has an optimizer.
    """
    optimizers = model_optimizers.stepping_optimizers(model)
    if not (optimizers and model.weights):
        return {}
    trained = model.trainable_weights
    parts = [_of_optimizer(optimizer, trained) for optimizer in optimizers]
    # It is not known yet which optimizer trains which weights, so only the largest one counts.
    if not model_optimizers.has_stepped(optimizers[0]):
        parts = [max(parts, key=lambda part: sum(part.values()))]
    adapted = [x for x in layer_paths(model).values() if getattr(x, "lora_enabled", False)]
    adapted = [x for x in adapted if not (x.quantization_mode or record_of(x).is_factored)]
    kernels = [bytes_of(own_weights(x)[:1], x.compute_dtype) for x in adapted]
    return {
        "weights": bytes_of(model.weights),
        "gradients": bytes_of(trained),
        **{name: sum(part[name] for part in parts) for name in parts[0]},
        # Under a stock optimizer, Keras adds LoRA's product to each kernel, and the backward pass
        # needs that sum. The product and the sum's gradient exist for one kernel at a time.
        "lora": sum(kernels) + 2 * max(kernels, default=0),
    }


def _of_optimizer(optimizer: keras.optimizers.Optimizer, trained: list[Variable]) -> dict[str, int]:
    """Returns the bytes of an optimizer's masters, slots, averages and accumulated sums.

    If the optimizer is not built yet, a copy of it is built without any values.
    """
    inner = inner_of(optimizer)
    is_ours = isinstance(optimizer, LossScaleOptimizer)
    has_masters = is_ours and options_of(optimizer)["master_weights"]
    if inner.built:
        trained = master_weights.variables_of(inner)
    else:
        inner = unbuilt_like(inner)
        with without_values():
            if is_ours:
                master_weights.build_with_float32_slots(inner, trained)
            else:
                inner.build(trained)
    averages = [average for average in ema.averages_of(inner) if average is not None]
    sums = [total for part in parts_of(inner) for total in accumulator_slots(part)]
    apart = set(map(id, [*averages, *sums]))
    narrow = [weight for weight in trained if formats.is_16_bit(weight.dtype)]
    return {
        "masters": bytes_of(narrow if has_masters else (), "float32"),
        "slots": bytes_of(v for v in inner.variables if id(v) not in apart and v.ndim),
        "ema": bytes_of(averages),
        "accumulation": bytes_of(sums),
    }
