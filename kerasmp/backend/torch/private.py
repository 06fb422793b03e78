"""Every use of a private name of PyTorch: its kernels for lists of tensors."""

import torch

foreach_norm = torch._foreach_norm
foreach_mul = torch._foreach_mul
foreach_mul_ = torch._foreach_mul_
foreach_clamp_min_ = torch._foreach_clamp_min_
foreach_clamp_max_ = torch._foreach_clamp_max_
fused_adam_ = torch._fused_adam_
fused_sgd_ = torch._fused_sgd_
