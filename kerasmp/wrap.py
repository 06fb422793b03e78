"""`wrap`, the one call that a user needs. `trainer_hooks` has what follows from it in `fit`."""

from typing import Any

from kerasmp.optimizers.loss_scale_optimizer import LossScaleOptimizer
from kerasmp.policy import Policy


def wrap(
    optimizer: Any,
    *,
    policy: Policy | str | None = None,
    loss_scale: Any = None,
    on_nonfinite: str = "skip",
    ema_warmup: bool = False,
    jit_compile: bool | str = "auto",
    skip_spikes: float | None = None,
    master_weights: bool = True,
    guard: bool = True,
) -> LossScaleOptimizer:
    """Makes an optimizer safe for mixed precision, without changing what it means.

    A model that is compiled with the result computes its outputs and its penalties in float32. Its
    `fit` undoes bad batches, cures overflows, and raises `NonFiniteError` when it is stuck.

    Args:
        optimizer: A Keras optimizer or its name. Set clipping, weight decay, accumulation and EMA
            on it, as usual. A stock `LossScaleOptimizer` is unwrapped and its scale carried over.
        policy: The policy that supplies the scaler. The global one by default.
        loss_scale: Overrides the policy's: "auto", "dynamic", "logmax", a number or a `LossScaler`.
        on_nonfinite: "skip" the step, or repair its gradients and apply it: "zero" or "saturate".
        ema_warmup: Caps the EMA's momentum at `(1 + n) / (10 + n)` after n updates.
        jit_compile: Whether the update is compiled, by XLA on TensorFlow and by `torch.compile` on
            PyTorch. "auto" compiles the parts where that pays, and on TensorFlow True all of it.
        skip_spikes: A number of standard deviations, such as 6. A finite step whose gradient norm
            is that far above its recent level, on a logarithmic scale, is skipped.
        master_weights: With False, 16-bit variables get no float32 masters, which saves four bytes
            a parameter. Each update is computed in float32 and rounded stochastically. It needs
            Adam, AdamW, SGD, `CompactAdam` or `HybridAdafactor`.
        guard: Whether `fit` runs under a `NumericsGuard`, and `train_on_batch` under its undo. A
            guard among the callbacks takes its place.

    Returns:
        A `LossScaleOptimizer`, for `compile` or a custom loop. One that is given is returned.

    Raises:
        ValueError: If an argument is not one of the above, if the scaler already serves another
            optimizer, or if `optimizer` is already built on 16-bit variables.

    >>> import keras
    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    >>> model.compile(wrap(keras.optimizers.Adam(1e-3)), "mse")
    >>> _ = model.train_on_batch(keras.ops.ones((4, 1)), keras.ops.ones((4, 1)))
    >>> int(model.optimizer.scaler.steps)
    1
    """
    options: dict[str, Any] = {
        "policy": policy,
        "loss_scale": loss_scale,
        "on_nonfinite": on_nonfinite,
        "ema_warmup": ema_warmup,
        "jit_compile": jit_compile,
        "skip_spikes": skip_spikes,
        "master_weights": master_weights,
        "guard": guard,
    }
    if not isinstance(optimizer, LossScaleOptimizer):
        return LossScaleOptimizer(optimizer, **options)
    defaults = wrap.__kwdefaults__ or {}
    if given := [f"{k}={value!r}" for k, value in options.items() if value != defaults[k]]:
        raise ValueError(
            f"`optimizer` is already wrapped. Received: {', '.join(given)}. "
            "To change them, wrap `optimizer.inner_optimizer`."
        )
    return optimizer
