"""Mixed-precision training for Keras 3 on TensorFlow."""

from kerasmp import _startup as _startup  # Must come before anything imports Keras.

# isort: split
from kerasmp._version import __version__ as __version__
from kerasmp.callbacks.guard import NonFiniteError, NumericsGuard
from kerasmp.callbacks.logger import LossScaleLogger
from kerasmp.diagnosis.diagnose import diagnose
from kerasmp.diagnosis.report import Report
from kerasmp.models.convert import convert
from kerasmp.models.summary import summary
from kerasmp.policy import Policy, bfloat16_scope, global_policy, set_global_policy
from kerasmp.regularizer import Float32Regularizer
from kerasmp.scalers.base import LossScaler
from kerasmp.scalers.rules import DynamicScaler, LogMaxScaler, StaticScaler
from kerasmp.step.optimizer import LossScaleOptimizer, wrap
from kerasmp.update_rules.compact_adam import CompactAdam
from kerasmp.update_rules.hybrid_adafactor import HybridAdafactor
from kerasmp.update_rules.registry import get_optimizer

__all__ = [
    "CompactAdam",
    "DynamicScaler",
    "Float32Regularizer",
    "HybridAdafactor",
    "LogMaxScaler",
    "LossScaleLogger",
    "LossScaleOptimizer",
    "LossScaler",
    "NonFiniteError",
    "NumericsGuard",
    "Policy",
    "Report",
    "StaticScaler",
    "bfloat16_scope",
    "convert",
    "diagnose",
    "get_optimizer",
    "global_policy",
    "set_global_policy",
    "summary",
    "wrap",
]
