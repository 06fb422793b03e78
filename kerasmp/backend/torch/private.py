"""Holds every use of a private name of PyTorch: in its kernels, compiler and dispatcher."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import torch
from torch._dynamo import eval_frame, exc
from torch._subclasses import fake_tensor
from torch.utils import _python_dispatch, _pytree

from kerasmp._internal import formats
from kerasmp._keras import contract, views
from kerasmp._keras.interception import Stage, for_this_thread, intercept, patched
from kerasmp.backend.interfaces import inspection

foreach_norm = torch._foreach_norm
foreach_copy_ = torch._foreach_copy_
foreach_mul = torch._foreach_mul
foreach_mul_ = torch._foreach_mul_
foreach_clamp_min_ = torch._foreach_clamp_min_
foreach_clamp_max_ = torch._foreach_clamp_max_
fused_adam_ = torch._fused_adam_
fused_sgd_ = torch._fused_sgd_

flatten = _pytree.tree_flatten
unflatten = _pytree.tree_unflatten
CompileError = exc.TorchDynamoException

unwatched = torch._C._DisableTorchDispatch
without_modes = _python_dispatch._disable_current_modes
running_node = torch._C._current_autograd_node


def current_device() -> torch.device:
    """Returns the device on which Keras creates tensors now."""
    return keras.ops.zeros(0).device


def set_data(tensor: torch.Tensor, data: torch.Tensor, grad: torch.Tensor | None) -> None:
    """Gives a parameter other memory, which may have another dtype."""
    tensor.grad = None
    tensor.data = data
    tensor.grad = grad


def without_process_group() -> contextlib.AbstractContextManager[None]:
    """Hides the process group for one block.

    Metrics and layers then do not wait for the other processes.
    """
    return for_this_thread(torch.distributed, is_initialized=lambda: False)


def has_ddp(model: keras.Layer) -> bool:
    return contract.once_made(model, "ddp_model") is not None


def renew_ddp(model: keras.Model) -> None:
    """Wraps the model in a new `DistributedDataParallel`, after weights have changed their dtypes.

    The old wrapper's buckets have the old dtypes, and a weight that changes its dtype loses its
    hook.
    """
    old = vars(model).pop("ddp_model")
    old._remove_autograd_hooks()
    options = {name: getattr(old, name) for name in ("device_ids", "process_group")}
    # To synchronize would give every process the first one's seeds and metrics.
    vars(model)["ddp_model"] = type(old)(model, init_sync=False, **options)


def without_ddp(model: keras.Model) -> contextlib.AbstractContextManager[None]:
    """Hides `DistributedDataParallel` for one block, since it would wait for other processes."""
    return patched(model, ddp_model=None) if contract.has("ddp_model") else contextlib.nullcontext()


def without_compiling() -> contextlib.AbstractContextManager[None]:
    """Turns `torch.compile` off for one block, in this thread alone."""
    return for_this_thread(eval_frame, _callback_from_stance=lambda _: None)


@functools.cache
def draw_in_float32_within_views() -> None:
    """Has Keras's samplers draw in float32 for a thread that has entered a view.

    The stages stay, since `torch.compile` would compile the step again whenever they changed.
    """
    samplers = contract.imported("keras.src.backend", "random")
    for name in ("uniform", "normal", "truncated_normal"):
        transform = inspection.in_float32(getattr(samplers, name))
        intercept(samplers, name, Stage.VIEW, functools.partial(_within_views, transform))
    intercept(samplers, "dropout", Stage.VIEW, functools.partial(_within_views, _dropout))


def _within_views(transform: Any, proceed: Any, /, *args: Any, **kwargs: Any) -> Any:
    if views.current() is None:
        return proceed(*args, **kwargs)
    return transform(proceed, *args, **kwargs)


def _dropout(proceed: Any, module: Any, /, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Draws a GPU's dropout mask in float32, since its kernel's draws may depend on the dtype.

    On a CPU, the mask is the same in any dtype.
    """
    if not formats.is_16_bit(getattr(inputs, "dtype", None)) or inputs.is_cpu:
        return proceed(module, inputs, *args, **kwargs)
    return proceed(module, inputs.float(), *args, **kwargs).to(inputs.dtype)


def looked_up_ids(node: Any) -> Any:
    """Returns the ids that a lookup's node in the backward graph has kept."""
    return node._saved_indices


def has_storage(tensor: torch.Tensor) -> bool:
    """Says whether a tensor has memory, which it does not on the meta device or under `vmap`."""
    return not tensor.is_meta and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def has_values(tensor: torch.Tensor) -> bool:
    """Says whether the tensor's numbers can be read. Under `faking` they cannot."""
    return has_storage(tensor) and not isinstance(tensor, fake_tensor.FakeTensor)


def is_under_function_transform() -> bool:
    """Says whether this runs under a transform of `torch.func`, or with forward-mode gradients."""
    is_forward_mode = torch.autograd.forward_ad._current_level >= 0
    return is_forward_mode or torch._C._are_functorch_transforms_active()


def faking() -> Any:
    """Has new tensors get a shape and a device but no memory, for one block."""
    return fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)


def reads_a_number(op: Any) -> bool:
    return op is torch.ops.aten._local_scalar_dense.default


def with_generator(op: Any) -> Any:
    """Returns the overload of a random op that also takes a generator, or None if there is none."""

    def names(overload: Any) -> set[str]:
        return {argument.name for argument in overload._schema.arguments}

    overloads = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    return next((x for x in (op, *overloads) if names(x) == names(op) | {"generator"}), None)


def written_by(op: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    """Returns the tensors that an op declares it will write."""
    if not op._schema.is_mutable:
        return []
    declared = op._schema.arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
    found = [given.get(a.name) for a in declared if a.alias_info and a.alias_info.is_write]
    flat = (each for value in found for each in (value if isinstance(value, list) else [value]))
    return [tensor for tensor in flat if isinstance(tensor, torch.Tensor)]


class Dispatching(_python_dispatch.TorchDispatchMode):
    """Has every op in its `with` block run by `run(op, args, kwargs)`."""

    def __init__(self, run: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()
        self._run = run

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._run(op, args, kwargs or {})


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Turns TF32 off for one block, and restores the user's settings afterwards.

    PyTorch has an older and a newer kind of setting for it, and the user may have used either. To
    read the older one raises once the two disagree.
    """
    cuda = torch.backends.cuda
    cudnn = torch.backends.cudnn
    mkldnn = torch.backends.mkldnn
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
        else:
            # A setting of "none" inherits from the more general one, so the general ones are
            # cleared first.
            general = torch.backends, cudnn, mkldnn
            for group in (*general, cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv):
                set_for_now(group, "fp32_precision", "none", group.fp32_precision)
        set_for_now(cudnn, "allow_tf32", False, for_cudnn)
        yield
