"""The two calls that make a model train in 16 bits: `wrap` and `convert`."""

from typing import Any, TypeVar

import keras

from kerasmp._internal import validation
from kerasmp._keras import layer_tree
from kerasmp._keras.trainer import finish_compile_again
from kerasmp.plan import planner
from kerasmp.plan.planner import give_policy
from kerasmp.policy import Policy, resolved
from kerasmp.sandbox.batches import Batches
from kerasmp.training import hooks
from kerasmp.training.optimizer import LossScaleOptimizer

ModelT = TypeVar("ModelT", bound=keras.Layer)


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


def convert(
    model: ModelT,
    policy: Policy | str,
    *,
    keep_float32: Any = (),
    x: Any = None,
    cast_frozen: bool = False,
) -> ModelT:
    """Puts a built or pretrained model under another policy, in place, and returns it.

    The weights keep their values. A layer becomes 16-bit if it runs a product. So does one of
    Keras's activation, norm, pooling, dropout, reshaping or merging layers, if it reads only 16-bit
    values. Some layers stay float32 even then: the outputs, preprocessing layers, layers that carry
    ids, and layers that cannot run in 16 bits. The model's optimizers are wrapped, and keep their
    state. If the conversion fails, the model is unchanged.

    Unlike `wrap(optimizer, policy=...)`, this also applies to `evaluate`, `predict` and files.

    A pure policy stores in 16 bits the weights that a mixed policy would cast at each use, so the
    outputs are the same. Some weights stay float32: those of norms, LoRA's factors, and any that a
    layer or the model's own `train_step` writes or reads in float32. A tied embedding becomes
    16-bit and computes its logits in float32, so they change by the rounding of its table.

    Weights are cast one at a time. No second copy of them is made, unless the model has its own
    `train_step`. A weight that becomes 16-bit leaves its precise value to its float32 master, and
    gets that value back if it becomes float32 again. On TensorFlow, a cast weight is a new
    `tf.Variable`, so trace your own `tf.function`s again.

    Args:
        model: Any Keras model.
        policy: "mixed_float16", "mixed_bfloat16", "float16", "bfloat16", "float32", "auto", or a
            `Policy` of one of them.
        keep_float32: Layer names, layer paths, glob patterns on paths, or layer classes. An entry
            means that layer itself; "block/*" means its children.
        x: Inputs, as for `fit`, for a model that cannot be called on zeros. If rounding would lose
            what varies in an input, the layer that first reads it stays float32. A model's own
            `train_step` is run on them; if it needs targets, pass a dataset or a generator.
            Without `x`, none of such a model's weights become 16-bit.
        cast_frozen: Whether a mixed policy stores the frozen weights in 16 bits, as a pure one
            does.

    Returns:
        The same model.

    Raises:
        ValueError: If an entry of `keep_float32` matches no layer, if a weight does not fit
            float16, if the model cannot be called without `x`, or if it is quantized to another
            format than int8 or int4.

    >>> model = keras.Sequential(
    ...     [keras.Input((4,)), keras.layers.Dense(8), keras.layers.Dense(2, "softmax")]
    ... )
    >>> [layer.compute_dtype for layer in convert(model, "mixed_float16").layers]
    ['float16', 'float32']
    """
    policy = resolved(policy)
    validation.flag("cast_frozen", cast_frozen)
    layer_tree.require_model(model)
    batch = inputs = None
    if x is not None:
        data = Batches(model, x, batch_size=2, most=1)
        batch = data.first
        # Two rows are enough to run the model on, but too few to show what varies in an input.
        if not data.is_batched:
            inputs = Batches(model, x, batch_size=32, most=1).first.x
    give_policy(
        model,
        policy,
        keep_float32,
        batch,
        wrapper=LossScaleOptimizer,
        cast_frozen=cast_frozen,
        lasting=True,
        inputs=inputs,
    )
    planner.say_if_nothing_is_narrow(model, policy.name)
    hooks.install(LossScaleOptimizer)  # A later `compile` must wrap its optimizer.
    finish_compile_again(model)
    return model
