"""Where and in what precision the arithmetic runs."""

import ctypes
import os
import platform
import shutil
import subprocess
import sys
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from styledg.runtime import files, runs
from styledg.runtime.errors import UserError, first_line
from styledg.runtime.runs import Record

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

# Two options of glibc's mallopt, as malloc.h numbers them.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3


def _best_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    if torch.backends.mps.is_available():
        return "mps"
    return "cpu"


def pick(name: str | None) -> torch.device:
    """The named device, or else the best one present. It is tried once, so that a broken one fails early."""
    if name is None:
        name = _best_device()
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(
            f"this build of torch cannot use a device '{name}' here ({first_line(error)[:70]}). "
            "Install one that suits the GPU and its driver, or pass --device cpu."
        ) from None
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = not torch.are_deterministic_algorithms_enabled()
        # TF32 is on by default, and float32 convolutions would then keep only 10 of their 23 bits.
        torch.backends.cudnn.allow_tf32 = False
    return device


def make_deterministic() -> None:
    """Give the same bits on the same GPU and versions, for the rest of this process. It costs some speed."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False


def provenance(device: torch.device) -> Record:
    """What a result records about the hardware and software that made it."""
    gpu = device.type == "cuda"
    arithmetic = {
        "tf32": gpu and (torch.backends.cudnn.allow_tf32 or torch.backends.cuda.matmul.allow_tf32),
        "cudnn_benchmark": gpu and torch.backends.cudnn.benchmark,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }
    versions = {name: metadata.version(name) for name in ("torch", "torchvision", "numpy", "pillow")}
    return {
        "hardware": describe(device),
        "git_revision": _git_revision(),
        "versions": {"python": platform.python_version(), **versions},
        "stage": Path(sys.argv[0]).name,
        "arithmetic": arithmetic,
    }


@cache
def _git_revision() -> str | None:
    # An installed copy may lie inside another repository, whose revision is not ours.
    if not (runs.HERE / ".git").exists() or not shutil.which("git"):
        return None
    command = ["git", "-C", str(runs.HERE), "describe", "--always", "--dirty", "--abbrev=12"]
    revision = subprocess.run(command, capture_output=True, text=True).stdout.strip()
    return revision or None


def layout(device: torch.device) -> torch.memory_format:
    """The memory format of feature maps.

    On Apple's MPS, batch-norm has given wrong gradients for channels-last (pytorch/pytorch#175189).
    """
    return torch.contiguous_format if device.type == "mps" else torch.channels_last


def keep_freed_memory() -> None:
    """glibc hands large feature maps back to the kernel, and faulting them in again slows every layer.

    This lasts for the whole process, so only our own scripts call it, and never a library call.
    """
    if platform.libc_ver()[0] == "glibc":
        for option in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 1 << 30)


def precision(name: str, device: torch.device, cpu_may_round: bool = True) -> str:
    """What `auto` means here: 16 bits where the hardware has them, and on a CPU only if it may round."""
    if name != "auto":
        return name
    if device.type == "cuda":
        major_version = torch.cuda.get_device_capability(device)[0]
        return "bf16" if major_version >= 8 else "fp16"
    if cpu_may_round and device.type == "cpu" and _cpu_has_bfloat16():
        return "bf16"
    return "fp32"


def _cpu_has_bfloat16() -> bool:
    """$ATEN_CPU_CAPABILITY can hide the units that it needs."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and "avx512_bf16" in _cpu_info().get("flags", "")


def cpu_is_amd() -> bool:
    return _cpu_info().get("vendor_id") == "AuthenticAMD"


def autocast(device: torch.device, precision: str) -> torch.autocast:
    if precision == "fp32":  # switches off any autocast around it
        return torch.autocast("cuda" if device.type == "cuda" else "cpu", enabled=False)
    return torch.autocast(device.type, DTYPES[precision])


def gradient_scaler(device: torch.device, precision: str) -> torch.amp.GradScaler:
    """A scaler that does nothing except under fp16, where small gradients would round to zero."""
    if precision == "fp16":
        return torch.amp.GradScaler(device.type, enabled=True)
    return torch.amp.GradScaler("cpu", enabled=False)


def describe(device: torch.device) -> str:
    """The hardware's name, as results record it."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = _cpu_info().get("model name", platform.machine())
    if device.type != "cpu":
        return f"{name}, {device.type}"
    threads = torch.get_num_threads()
    unit = "thread" if threads == 1 else "threads"
    return f"{name}, {threads} {unit}"


@cache
def _cpu_info() -> dict[str, str]:
    """The fields of /proc/cpuinfo, which only Linux has."""
    info = {}
    if sys.platform == "linux":
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            key, _, value = line.partition(":")
            info[key.strip()] = value.strip()
    return info


def derived_seed(*parts: Any) -> int:
    """An independent seed for one use, such as (seed, "epoch", 3)."""
    return int(files.digest(parts)[:8], 16)
