"""Optimizers by name."""

from typing import Any

import keras

from kerasmp import _keras, errors
from kerasmp.update_rules.compact_adam import CompactAdam
from kerasmp.update_rules.hybrid_adafactor import HybridAdafactor

OPTIMIZERS = (CompactAdam, HybridAdafactor)
_CLIPPED = {"bsadam": CompactAdam, "bsadafactor": HybridAdafactor}


def get_optimizer(name: str, **kwargs: Any) -> keras.optimizers.Optimizer:
    """A new optimizer: "compact_adam", "hybrid_adafactor", or any Keras optimizer's name.

    "bs_adam" and "bs_adafactor" are the first two with `global_clipnorm=1.0`, as in blocksparse
    recipes, unless `kwargs` choose the clipping.

    >>> get_optimizer("bs_adam", learning_rate=0.01).global_clipnorm
    1.0
    """
    cls = class_named(name) if isinstance(name, str) else None
    if cls is None:
        names = ["bs_adam", "bs_adafactor", *map(_keras.default_name, _classes())]
        expected = 'the name of an optimizer, such as "adam", "compact_adam" or "hybrid_adafactor"'
        raise errors.invalid("name", name, expected, names)
    if _plain(name) in _CLIPPED and all(kwargs.get(k) is None for k in ("clipnorm", "clipvalue")):
        kwargs.setdefault("global_clipnorm", 1.0)
    return cls(**kwargs)


def class_named(name: str) -> type | None:
    return ({_plain(cls.__name__): cls for cls in _classes()} | _CLIPPED).get(_plain(name))


def _classes() -> list[type]:
    base = keras.optimizers.Optimizer
    stock = [cls for cls in vars(keras.optimizers).values() if isinstance(cls, type)]
    no_rule = (base, keras.optimizers.LossScaleOptimizer)
    return [*OPTIMIZERS, *(cls for cls in stock if issubclass(cls, base) and cls not in no_rule)]


def _plain(name: str) -> str:
    return name.replace("_", "").lower()
