"""Mixed-precision training for Keras 3, on TensorFlow, JAX and PyTorch."""

from kerasmp._version import __version__ as __version__
from kerasmp.analysis.comparison.measure import compare
from kerasmp.analysis.comparison.results import Comparison
from kerasmp.analysis.diagnosis.diagnose import diagnose
from kerasmp.analysis.diagnosis.findings import Finding
from kerasmp.analysis.diagnosis.report import Report
from kerasmp.analysis.summary import Summary, summary
from kerasmp.optimizers import loss_scale_optimizer as _optimizer
from kerasmp.optimizers.compact_adam import CompactAdam
from kerasmp.optimizers.hybrid_adafactor import HybridAdafactor
from kerasmp.optimizers.loss_scale_optimizer import LossScaleOptimizer
from kerasmp.optimizers.registry import get_optimizer
from kerasmp.plan.chunk_loss import chunk_loss
from kerasmp.plan.convert import convert
from kerasmp.plan.merge import merge
from kerasmp.plan.quantized_loading import quantizing
from kerasmp.plan.recompute import recompute
from kerasmp.policy import Policy, bfloat16_scope, global_policy, set_global_policy
from kerasmp.regularizer import Float32Regularizer
from kerasmp.scalers.base import LossScaler, Stats
from kerasmp.scalers.rules import DynamicScaler, LogMaxScaler, StaticScaler
from kerasmp.training import hooks as _hooks
from kerasmp.training.backup.callback import BackupAndRestore
from kerasmp.training.guard.callback import NumericsGuard
from kerasmp.training.guard.incidents import Incident
from kerasmp.training.guard.nonfinite_error import NonFiniteError
from kerasmp.training.logger.callback import LossScaleLogger
from kerasmp.wrap import wrap

_optimizer.hook_installers.append(_hooks.install)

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
    "merge",
    "quantizing",
    "recompute",
    "set_global_policy",
    "summary",
    "wrap",
]
