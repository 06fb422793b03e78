"""Implements `wrap`, the one call that makes a model train in 16 bits."""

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
    `fit` undoes bad batches, moves a layer that overflows to float32, and raises `NonFiniteError`
    if it is stuck.

    Args:
        optimizer: A Keras optimizer or its name. Set clipping, weight decay, accumulation and EMA
            on it, as usual. A stock `LossScaleOptimizer` is unwrapped and its scale carried over.
        policy: The policy of the training step, which also supplies the scaler. A mixed one holds
            inside `train_step` alone: validation, `predict` and saved files stay float32. A pure
            one, "float16" or "bfloat16", converts the model as `convert` does. By default, the
            layers keep their own policies, and the global policy supplies the scaler.
        loss_scale: The loss scale, in place of the policy's. It is "auto", "dynamic", "logmax", a
            number or a `LossScaler`.
        on_nonfinite: What to do with a step whose gradients are not finite. "skip" leaves the step
            out. "zero" and "saturate" repair its gradients, and apply it.
        ema_warmup: Caps the EMA's momentum at `(1 + n) / (10 + n)` after n updates.
        jit_compile: Whether the update is compiled, by XLA on TensorFlow and by `torch.compile` on
            PyTorch. "auto" compiles the parts where that pays. On TensorFlow, True compiles all of
            it.
        skip_spikes: A number of standard deviations, such as 6. A finite step whose gradient norm
            is that far above its recent level, on a logarithmic scale, is skipped.
        master_weights: Whether each 16-bit variable gets a master, which is a float32 copy that the
            optimizer trains. False saves four bytes a parameter. Each update is then computed in
            float32 and rounded stochastically, which needs Adam, AdamW, SGD, `CompactAdam` or
            `HybridAdafactor`.
        guard: Whether `fit` and `train_on_batch` run under a `NumericsGuard`. A guard
            among the callbacks takes its place.

    Returns:
        A `LossScaleOptimizer`, for `compile` or a custom loop. If `optimizer` is one already, it is
        returned as it is.

    Raises:
        ValueError: If an argument has another value, if the scaler already serves another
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
    given = [f"{k}={value!r}" for k, value in options.items() if value != defaults[k]]
    if given:
        raise ValueError(
            f"`optimizer` is already wrapped. Received: {', '.join(given)}. "
            "To change them, wrap `optimizer.inner_optimizer`."
        )
    return optimizer
