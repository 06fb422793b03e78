"""Turns TF32 off for the float32 reference, whichever of PyTorch's two settings the user has."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def turned_off() -> Iterator[None]:
    """Afterwards both kinds of setting read as they did. The older raises once the two disagree."""
    cuda, cudnn, mkldnn = torch.backends.cuda, torch.backends.cudnn, torch.backends.mkldnn
    with contextlib.ExitStack() as stack:

        def set_for_now(group: Any, name: str, value: Any, before: Any) -> None:
            if before != value:
                stack.callback(setattr, group, name, before)
                setattr(group, name, value)

        for_cudnn = False
        with contextlib.suppress(RuntimeError):
            for_cudnn = cudnn.allow_tf32
        if torch.__version__ < "2.9":
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        else:  # One that is "none" reads as the more general one, so that must be cleared before.
            general = torch.backends, cudnn, mkldnn
            for group in (*general, cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv):
                set_for_now(group, "fp32_precision", "none", group.fp32_precision)
        set_for_now(cudnn, "allow_tf32", False, for_cudnn)
        yield
