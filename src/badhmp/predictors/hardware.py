"""Selects the device, and the precision of the hidden layers."""

import functools
import os
import platform
import subprocess
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch

from badhmp.errors import InputError

PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def _has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    has_native_support = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return has_native_support and torch.backends.mkldnn.is_available()


@functools.cache
def _can_start_triton() -> bool:
    try:
        import triton

        triton.runtime.driver.active.get_current_target()  # Builds its launcher, with the system's compiler.
    except (ImportError, OSError, RuntimeError, subprocess.CalledProcessError) as error:
        warnings.warn(f"Training is slower because Triton did not start: {error}", stacklevel=1)
        return False
    return True


def is_triton_enabled(device: torch.device) -> bool:
    """The kernels are sized for the shared memory of NVIDIA's Hopper, compute capability 9.x.

    A ROCm build of PyTorch also names its devices `cuda`, and reports 9.x for AMD's MI100 to MI300.
    """
    is_allowed = (
        device.type == "cuda" and torch.version.hip is None and os.environ.get("BADHMP_TRITON") != "0"
    )
    return is_allowed and torch.cuda.get_device_capability(device)[0] == 9 and _can_start_triton()


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype
    """Precision of the hidden layers. Positions are always float32."""

    @classmethod
    def resolve_all(cls, device: str = "auto", precision: str = "auto") -> list[Self]:
        """One entry per selected device: `auto` and `cuda` select every GPU."""
        if precision != "auto" and precision not in PRECISIONS:
            raise InputError(f"unknown precision {precision!r}. Choose from auto, {', '.join(PRECISIONS)}.")
        gpu_names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        devices_by_option = {"auto": gpu_names or ["cpu"], "cuda": gpu_names, "cpu": ["cpu"]}
        devices_by_option |= {name: [name] for name in gpu_names}
        if not devices_by_option.get(device):
            available = ", ".join(name for name, devices in devices_by_option.items() if devices)
            raise InputError(f"device {device!r} is not available here. Choose from {available}.")
        return [
            cls(
                resolved,
                PRECISIONS.get(precision, torch.bfloat16 if _has_fast_bfloat16(resolved) else torch.float32),
            )
            for resolved in map(torch.device, devices_by_option[device])
        ]

    @classmethod
    def resolve_first(cls, device: str = "auto", precision: str = "auto") -> Self:
        return cls.resolve_all(device, precision)[0]

    def describe(self) -> dict[str, str]:
        if self.device.type == "cuda":
            name = torch.cuda.get_device_name(self.device)
        else:
            cpuinfo_path = Path("/proc/cpuinfo")
            lines = cpuinfo_path.read_text().splitlines() if cpuinfo_path.exists() else []
            model_names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
            thread_count = torch.get_num_threads()
            cpu_name = model_names[0] if model_names else platform.machine()
            name = f"{cpu_name}, {thread_count} thread{'s' * (thread_count > 1)}"
        return {"name": name, "precision": str(self.dtype).removeprefix("torch.")}
