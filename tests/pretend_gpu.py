"""A pytest plugin with a GPU that is only pretended: tensors stay in main memory, and remember where they would be.

It raises where a real device would: on tensors of two devices in one call, on NumPy's view of a GPU tensor, and on what
Apple's MPS lacks. It sees only the waits that Python asks for, and nothing of kernels, memory, speed or workers.
"""

from contextlib import ExitStack, contextmanager
from functools import partialmethod
from unittest import mock

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

HOST = torch.device("cpu")
MOVES = {"to", "cpu", "cuda", "type_as"}
ACROSS = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as", "backward"}
WAITS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "nonzero", "unique", "bincount", "cov"}
WAITS |= {"equal", "masked_select", "repeat_interleave"}


def tensors_in(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


def on_gpu(tensor):
    """The mark is on the storage, so that views share it."""
    return torch._C._has_storage(tensor) and hasattr(tensor.untyped_storage(), "pretended")


class PretendGpu(TorchFunctionMode):
    def __init__(self, kind):
        super().__init__()
        self.device, self.may_wait = torch.device(kind, 0), True

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        asked = function.__self__.__name__ if name == "__get__" else None
        if asked in ("device", "is_cpu", "is_cuda", "is_mps") and on_gpu(args[0]):
            return self.device if asked == "device" else asked == f"is_{self.device.type}"
        if name in ("device", "_parse_to"):
            return function(*args, **kwargs)
        if name in MOVES:
            return self.moved(name, *args, **kwargs)
        if name == "pin_memory":
            self.refuse(on_gpu(args[0]) or self.device.type != "cuda", "only CUDA pins, and only the host's tensors")
            return args[0].clone()
        given = [args[0]] if name == "__deepcopy__" else tensors_in(args, kwargs)
        placed = any(map(on_gpu, given))
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type != "meta":  # a factory
            placed, kwargs["device"] = torch.device(kwargs["device"]).type != "cpu", HOST
            self.refuse(placed and name in ("tensor", "as_tensor") and not self.may_wait, "a copy waits")
            made = function(*args, **kwargs)
            result = made.clone() if any(made is own and on_gpu(own) != placed for own in given) else made
        else:
            if placed:
                self.check(name, args, given)
            result = function(*args, **kwargs)
        self.refuse(placed and kwargs.get("generator") is not None, "the generator is the host's")
        return self.placed(result) if placed and name not in ("copy_", "__set__") else result

    def refuse(self, wrong, why):
        if wrong:
            raise RuntimeError(f"pretended {self.device.type}: {why}")

    def check(self, name, args, given):
        """Of a call with a tensor on the GPU. Scalars may stay on the host, and so may indices."""
        self.refuse(name in ("numpy", "__array__"), "NumPy cannot see a tensor on the GPU")
        self.refuse(name in WAITS and not self.may_wait, f"{name} waits for the GPU")
        if name in ("__getitem__", "__setitem__"):
            by_tensor, value = tensors_in(args[1]), [own for own in tensors_in(args[2:]) if own.ndim]
            slow = any(own.dtype == torch.bool or not on_gpu(own) for own in by_tensor)
            self.refuse(slow and not self.may_wait, "a mask, or an index on the host, waits for the GPU")
            mixed = any(map(on_gpu, by_tensor)) and not on_gpu(args[0])
            mixed |= bool(by_tensor) and any(on_gpu(own) != on_gpu(args[0]) for own in value)
        else:
            in_place = name.endswith("_") and not name.endswith("__") and isinstance(args[0], Tensor)
            mixed = any(own.ndim and not on_gpu(own) for own in given) or (in_place and not on_gpu(args[0]))
        self.refuse(mixed and name not in ACROSS, f"{name} got tensors on two devices")
        if self.device.type == "mps":
            self.refuse(name == "_sample_dirichlet", "there is no Beta sampler")
            self.refuse(name == "batch_norm" and not args[0].is_contiguous(), "batch-norm is unsafe on channels-last")

    def moved(self, name, tensor, *args, **kwargs):
        target, args = {"cpu": HOST, "cuda": self.device}.get(name, kwargs.pop("device", None)), list(args)
        if args and isinstance(args[0], Tensor):
            target, args[0] = self.device if on_gpu(args[0]) else HOST, args[0].dtype
        elif args and isinstance(args[0], str | torch.device):
            target, args[0] = args[0], HOST
        there = on_gpu(tensor) if target is None else torch.device(target).type != "cpu"
        crosses, result = there != on_gpu(tensor), tensor.to(*args, **kwargs)
        self.refuse(crosses and not self.may_wait and not (there and kwargs.get("non_blocking")), "a copy waits")
        result = result.clone() if crosses else result
        return self.placed(result) if there else result

    def placed(self, result):
        for tensor in tensors_in(result):
            self.refuse(self.device.type == "mps" and tensor.dtype == torch.float64, "there is no float64")
            tensor.untyped_storage().pretended = True
        return result


def on_the_host(owner):
    """Autocast and the gradient scaler then act on what really holds the tensors."""
    real = owner.__init__

    def start(self, *args, device_type=None, device=None, **kwargs):
        real(self, "cpu", *args[1:], **kwargs)

    return mock.patch.object(owner, "__init__", start)


@contextmanager
def pretending(kind):
    import timm  # noqa: F401
    import torch._dynamo  # noqa: F401 (it and the two below look for a GPU while they are imported)
    import torchvision  # noqa: F401

    mode = PretendGpu(kind)
    answers = {"backends.mps.is_available": kind == "mps", "cuda.is_available": kind == "cuda"}
    answers |= {"cuda.get_device_name": "pretended", "cuda.get_device_capability": (9, 0)}
    answers |= {"cuda.mem_get_info": (1 << 33, 1 << 33), "cuda.is_current_stream_capturing": False}
    answers |= {"accelerator.is_available": False}
    loader = DataLoader.__init__
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(mock.patch(f"torch.{name}", lambda *_, answer=answer, **__: answer))
        for patch in (
            mock.patch("torch.cuda.set_sync_debug_mode", lambda how: setattr(mode, "may_wait", how != "error")),
            mock.patch.object(DataLoader, "__init__", partialmethod(_in_this_process, loader)),
            on_the_host(torch.autocast),
            on_the_host(torch.amp.GradScaler),
        ):
            stack.enter_context(patch)
        with mode:
            yield


def _in_this_process(self, start, *args, **kwargs):
    start(self, *args, **kwargs | {"num_workers": 0, "pin_memory": False})


@pytest.fixture(params=["cuda", "mps"])
def gpu(request):
    """The name of a device: the real one where there is one, else a pretended one."""
    real = torch.cuda.is_available() if request.param == "cuda" else torch.backends.mps.is_available()
    with ExitStack() if real else pretending(request.param):
        yield request.param
