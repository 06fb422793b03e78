"""The guarded step of `fit`, lowered for a TPU. Nothing here runs on one."""

import contextlib
import re

import jax
import keras
import numpy as np
import pytest
from jax import export
from keras import layers

import kerasmp
from kerasmp._keras.interception import Stage, intercepting
from kerasmp.backend import trainer
from kerasmp.backend.jax import private
from kerasmp.training.guard.rollback import rollback_of

pytestmark = pytest.mark.usefixtures("selecting")
OPTIMIZERS = {
    "adam": lambda: keras.optimizers.AdamW(global_clipnorm=1.0),
    "window, ema": lambda: keras.optimizers.SGD(use_ema=True, gradient_accumulation_steps=2),
    "8 bits": lambda: kerasmp.CompactAdam(bits=8),
}


def lowered(inner, *further):
    stack = [layers.Embedding(600, 8), layers.Dense(8), layers.BatchNormalization()]
    stack += [*further, layers.Dense(600)]
    model = keras.Sequential([keras.Input((4,), dtype="int32"), *stack])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(kerasmp.wrap(inner, policy="mixed_bfloat16"), loss, metrics=["accuracy"])
    batch = (np.ones((8, 4), "int32"),) * 2
    model._symbolic_build(data_batch=batch)
    if distribution := keras.distribution.distribution():
        batch = jax.device_put(batch, distribution.get_data_layout((8, 4)).backend_layout)
    state = [[v.value for v in group] for group in private.state_variables(model)]
    undo = trainer.as_transform(rollback_of(model, in_fit=True))
    with intercepting(model, Stage.UNDO, train_step=undo):
        return export.export(jax.jit(model.train_step), platforms=["tpu"])(state, batch)


def wide_types(exported):
    """Of values. An op's attributes, such as its axes, always have 64 bits."""
    text = re.sub(r"dense<[^>]*> : tensor<[^>]*>(?=[,}])", "", exported.mlir_module())
    return set(re.findall(r"tensor<(?:\d+x)*(u?[if]64)>", text))


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("devices", [1, 4])
def test_it_has_no_host_callback_and_no_64_bit_type(devices, optimizer):
    with keras.distribution.DataParallel().scope() if devices > 1 else contextlib.nullcontext():
        exported = lowered(OPTIMIZERS[optimizer]())
    assert (exported.platforms, exported.nr_devices) == (("tpu",), devices)
    text = exported.mlir_module()
    assert "xbf16>" in text and "stablehlo.is_finite" in text
    assert not re.search(r"@\w*callback|stablehlo\.(send|recv|infeed|outfeed)", text)
    assert not (wide_types(exported) or exported.ordered_effects or exported.unordered_effects)


def test_both_would_show():
    def printing(x):
        jax.debug.print("{}", x)
        return x

    with pytest.raises((NotImplementedError, ValueError), match=r"callback|lowering platform"):
        lowered("sgd", layers.Lambda(printing, output_shape=(4, 8)))
    with jax.enable_x64() if hasattr(jax, "enable_x64") else jax.experimental.enable_x64():
        wide = jax.jit(lambda x: (x.astype("float64") * 2).astype("float32"))
        assert wide_types(export.export(wide, platforms=["tpu"])(np.ones(2, "float32"))) == {"f64"}
