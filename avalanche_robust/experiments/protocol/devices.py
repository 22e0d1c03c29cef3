"""The device that a run trains on."""

import logging
import os
import platform
import shutil
import subprocess
import warnings
from importlib.metadata import version
from typing import Any

import torch

from avalanche_robust.fast.frozen import has_bf16

log = logging.getLogger(__name__)

PACKAGES = ("avalanche-robust", "avalanche-lib", "torch", "torchvision", "pyautoattack", "numpy")


def pick_device(name: str) -> torch.device:
    name = f"cuda:{name}" if (name := str(name)).isdigit() else name
    if name == "auto":
        if not torch.cuda.is_available() and (reason := unusable_gpu()):
            log.warning("WARNING: this runs on the CPU, which is far slower. %s", reason)
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name not in ("cpu", "mps", "cuda") and not name.removeprefix("cuda:").isdigit():
        raise ValueError(f"device is {name!r}; choose auto, cpu, mps, cuda, cuda:N or N.")
    device = torch.device(name)
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise ValueError("device is 'mps', but PyTorch finds no Apple GPU here.")
    found = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if device.type == "cuda" and (device.index or 0) >= found:
        reason = "" if found else unusable_gpu()
        raise ValueError(
            f"device is {name!r}, but PyTorch sees {found} GPUs here. {reason}".strip()
        )
    return device


def unusable_gpu() -> str:
    """Why PyTorch does not use this machine's NVIDIA GPU; nothing if there is no sign of one."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return ""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        torch.cuda.is_available()
    complains = any("driver" in str(warning.message) for warning in said)
    if not (complains or torch.cuda.device_count() or _driver_lists_a_gpu()):
        return ""
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    return (
        f"This machine has an NVIDIA GPU, but torch {torch.__version__} is built {build} and "
        "cannot use it with this driver. Update the driver, or install a build of torch that "
        "suits it: https://pytorch.org/get-started/locally."
    )


def _driver_lists_a_gpu() -> bool:
    tool = shutil.which("nvidia-smi")
    return bool(
        tool and subprocess.run([tool, "-L"], capture_output=True).stdout.startswith(b"GPU")
    )


def environment(device: torch.device) -> dict[str, Any]:
    name = str(torch.cpu.get_capabilities().get("cpu_name", platform.machine()))
    return {
        "versions": {"python": platform.python_version(), **{p: version(p) for p in PACKAGES}},
        "hardware": {
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else name,
            "type": device.type,
            "bf16": has_bf16(device),
            "threads": torch.get_num_threads(),
        },
    }
