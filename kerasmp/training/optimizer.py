"""The optimizer that `wrap` returns."""

from typing import final

import keras

from kerasmp.optimizers.loss_scale_optimizer import WrappedOptimizer
from kerasmp.training import hooks


@final
@keras.saving.register_keras_serializable("kerasmp")
class LossScaleOptimizer(WrappedOptimizer):
    """What `wrap` returns: an optimizer that scales the loss, and skips steps that overflow.

    Options and methods that it does not have itself, such as `clipnorm` or `beta_1`, are read from
    and set on `inner_optimizer`.

    Args:
        inner_optimizer: As `optimizer` in `wrap`.
        initial_scale: As in Keras's `LossScaleOptimizer`, in place of `loss_scale`.
        dynamic_growth_steps: Likewise.
        name: The optimizer's name.
        **kwargs: `policy`, `loss_scale`, `on_nonfinite`, `ema_warmup`, `jit_compile`,
            `skip_spikes`, `master_weights` and `guard`, as in `wrap`.

    Raises:
        ValueError: As `wrap` does.

    >>> weight, optimizer = keras.Variable(1.0), LossScaleOptimizer(keras.optimizers.SGD(0.25), 8.0)
    >>> float(optimizer.scale_loss(2.0))  # Of the loss `2 * weight`.
    16.0
    >>> optimizer.apply([keras.ops.array(16.0)], [weight])  # The gradient of that.
    >>> float(weight.numpy()), float(optimizer.scaler.grad_norm)
    (0.5, 2.0)
    """

    def _meet_keras(self) -> None:
        hooks.install(LossScaleOptimizer)
