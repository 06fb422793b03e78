"""A stand-in for an accelerator, on any machine. Its tensors have real values in the host's memory,
and obey a device's rules: they do not mix with the host's, and NumPy cannot read them."""

import collections
import contextlib
import traceback
from unittest import mock

import keras
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_FROM_DATA = {"as_tensor", "tensor", "asarray"}
_WAITS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "nonzero"}


def is_on_device(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "is_on_fake_device", False)


class FakeDevice(TorchFunctionMode):
    """`copies` counts those from the host, and `waits` the reads by it, by where they were made."""

    def __init__(self, kind):
        super().__init__()
        self.device = torch.device(kind, 0)
        self.copies, self.waits = collections.Counter(), collections.Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        there = any(map(is_on_device, tensors))
        if name == "__get__" and there:
            facts = {"device": self.device, "is_cpu": False, f"is_{self.device.type}": True}
            if (attribute := function.__self__.__name__) in facts:
                return facts[attribute]
        if name in ("numpy", "__array__") and there:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy.")
        if name == "index_copy_" and there and self.device.type == "mps":
            raise NotImplementedError("aten::index_copy.out is not implemented for the MPS device.")
        if name.startswith("_fused_") and self.device.type == "mps" and torch.__version__ < "2.13":
            kwargs["found_inf"] = None

        target = "cpu" if name == "cpu" else kwargs.get("device")
        if name == "to" and args[1:] and isinstance(args[1], str | torch.device):
            target, args = args[1], (args[0], "cpu", *args[2:])
        if target is not None and torch.device(target).type == "meta":
            return function(*args, **kwargs)
        kwargs |= {"device": "cpu"} if kwargs.get("device") is not None else {}
        goes_there = there if target is None else torch.device(target).type != "cpu"
        moves = goes_there != there and name in {*_FROM_DATA, "to", "cpu"}
        if name == "copy_":
            goes_there = is_on_device(args[0])
            if torch.is_tensor(args[1]) and is_on_device(args[1]) != goes_there:
                self._count(self.copies if goes_there else self.waits)
        elif moves or (name in _WAITS and there):
            self._count(self.copies if moves and goes_there else self.waits)
        elif there and any(t.ndim and not is_on_device(t) for t in tensors):
            raise RuntimeError(f"{name}: expected all tensors to be on the same device.")

        result = function(*args, **kwargs)
        result = result.clone() if moves else result
        for tensor in tree_leaves(result) if goes_there else ():
            if isinstance(tensor, torch.Tensor):
                tensor.untyped_storage().is_on_fake_device = True
        return result

    def _count(self, counter):
        ours = [frame for frame in traceback.extract_stack() if "/kerasmp/" in frame.filename]
        counter.update(f"{frame.filename}:{frame.lineno}" for frame in ours[-1:])


@contextlib.contextmanager
def on_fake_device(kind="cuda"):
    """Inside, Keras makes its tensors on a Tesla T4, or on Apple's GPU."""
    t4 = mock.Mock(major=7, minor=5)
    t4.name = "Tesla T4"
    with (
        mock.patch("torch.cuda.get_device_properties", return_value=t4),
        keras.device(f"{kind}:0"),
        FakeDevice(kind) as device,
    ):
        yield device
