"""The device, precision and memory that this machine offers for training."""

from functools import cache
from pathlib import Path

import psutil
import torch
from lightning.pytorch.accelerators import MPSAccelerator

CGROUP_ROOT = Path("/sys/fs/cgroup")


def select_device(accelerator: str) -> str:
    """Return "cuda" or "cpu", the devices that every runtime supports, for a value of `trainer.accelerator`."""
    return "cuda" if accelerator in ("auto", "gpu", "cuda") and torch.cuda.is_available() else "cpu"


def select_accelerator(accelerator: str, world_size: int) -> str:
    """Resolve "auto" and "gpu" for gradient descent. MPS has no collective operations, so it needs one process."""
    if accelerator in ("auto", "gpu") and torch.cuda.is_available():
        return "cuda"
    if accelerator in ("auto", "gpu") and world_size == 1 and MPSAccelerator.is_available():
        return "mps"
    return "cpu" if accelerator == "auto" else accelerator


@cache
def has_bfloat16(cuda: bool) -> bool:
    """Whether the processor has bfloat16 instructions. Emulation is slower than float32."""
    if cuda:
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))


def select_precision(accelerator: str) -> str:
    if accelerator in ("cpu", "cuda") and has_bfloat16(accelerator == "cuda"):
        return "bf16-mixed"
    return "16-mixed" if accelerator == "cuda" else "32-true"


def get_available_memory() -> int:
    """Return the machine's available bytes, or the limit of this process's cgroup (v1 or v2) if that is lower."""
    membership_path = Path("/proc/self/cgroup")
    lines = membership_path.read_text().splitlines() if membership_path.exists() else []
    leaf_groups = [Path(line.split(":", 2)[2].lstrip("/")) for line in lines]
    limit_paths = [
        path
        for leaf_group in leaf_groups
        for group in (leaf_group, *leaf_group.parents)
        for path in (CGROUP_ROOT / group / "memory.max", CGROUP_ROOT / "memory" / group / "memory.limit_in_bytes")
    ]
    limits = [text for path in limit_paths if path.is_file() and (text := path.read_text().strip()).isdecimal()]
    return min([psutil.virtual_memory().available, *map(int, limits)])
