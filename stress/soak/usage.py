"""How much memory the process holds."""

import ctypes
import gc
import os
import subprocess
from pathlib import Path

import numpy as np

from stress.memory import free_device_bytes

MIB = 2**20
ALLOWED_GROWTH_MIB = 64


def device_mib() -> float:
    """This process's own use if the driver tells it, or else the whole GPU's less a constant."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    by_process = dict(
        line.split(", ") for line in subprocess.check_output(query, text=True).splitlines()
    )
    own = by_process.get(str(os.getpid()), "")
    if own.isdigit():
        return float(own)
    print("The driver doesn't tell this process's memory, so other processes' counts too.")
    return -free_device_bytes() / MIB


def memory_in_use() -> np.ndarray:
    """MiB on the host and on the device."""
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return np.array([pages * os.sysconf("SC_PAGE_SIZE") / MIB, device_mib()])


def check_level(what: str, earlier: np.ndarray, kept_mib: float = 0) -> None:
    """`kept_mib` is what the process is meant to keep."""
    (host, device), allowed = memory_in_use() - earlier, ALLOWED_GROWTH_MIB + kept_mib
    print(f"{what}: host {host:+.0f} MiB, device {device:+.0f} MiB, of {allowed:.0f}", flush=True)
    assert max(host, device) < allowed, "memory keeps growing"
