"""Mixed-precision training for Keras 3, on TensorFlow, JAX and PyTorch."""

from kerasmp import trainer_hooks as _trainer_hooks  # noqa: F401  For the first optimizer.
from kerasmp._version import __version__ as __version__
from kerasmp.callbacks.backup.callback import BackupAndRestore
from kerasmp.callbacks.guard.callback import NumericsGuard
from kerasmp.callbacks.guard.incidents import Incident
from kerasmp.callbacks.guard.nonfinite_error import NonFiniteError
from kerasmp.callbacks.logger.callback import LossScaleLogger
from kerasmp.comparison.measure import compare
from kerasmp.comparison.results import Comparison
from kerasmp.conversion.convert import convert
from kerasmp.diagnosis.diagnose import diagnose
from kerasmp.diagnosis.findings import Finding
from kerasmp.diagnosis.report import Report
from kerasmp.memory.chunk_loss import chunk_loss
from kerasmp.memory.quantized_loading import quantizing
from kerasmp.memory.recompute import recompute
from kerasmp.memory.summary import Summary, summary
from kerasmp.optimizers.compact_adam import CompactAdam
from kerasmp.optimizers.hybrid_adafactor import HybridAdafactor
from kerasmp.optimizers.loss_scale_optimizer import LossScaleOptimizer
from kerasmp.optimizers.registry import get_optimizer
from kerasmp.policy import Policy, bfloat16_scope, global_policy, set_global_policy
from kerasmp.regularizer import Float32Regularizer
from kerasmp.scalers.base import LossScaler, Stats
from kerasmp.scalers.rules import DynamicScaler, LogMaxScaler, StaticScaler
from kerasmp.wrap import wrap

__all__ = [
    "BackupAndRestore",
    "CompactAdam",
    "Comparison",
    "DynamicScaler",
    "Finding",
    "Float32Regularizer",
    "HybridAdafactor",
    "Incident",
    "LogMaxScaler",
    "LossScaleLogger",
    "LossScaleOptimizer",
    "LossScaler",
    "NonFiniteError",
    "NumericsGuard",
    "Policy",
    "Report",
    "StaticScaler",
    "Stats",
    "Summary",
    "bfloat16_scope",
    "chunk_loss",
    "compare",
    "convert",
    "diagnose",
    "get_optimizer",
    "global_policy",
    "quantizing",
    "recompute",
    "set_global_policy",
    "summary",
    "wrap",
]
