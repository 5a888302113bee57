"""Puts this process's CPU tensors in arena.cc's memory, which wastes little and reads fast."""

import contextlib
import ctypes
import platform
import resource
from pathlib import Path

import torch

from .build import compiled

_installed: list[ctypes.CDLL] = []


def install() -> bool:
    """Until the process ends. False where it cannot be built, or its unused room would count."""
    if not _installed and not _reserving_costs():
        with contextlib.suppress(OSError):
            root, abi = Path(torch.__file__).parent, int(torch.compiled_with_cxx11_abi())
            flags = ["-O2", "-std=c++20", f"-D_GLIBCXX_USE_CXX11_ABI={abi}", f"-I{root / 'include'}"]
            flags += [f"-L{root / 'lib'}", "-lc10", f"-DFOR={torch.__version__}-{torch.version.git_version}"]
            library = compiled(["arena.cc"], flags)
            library.install.restype = ctypes.c_bool
            if library.install():
                _installed.append(library)
    return installed()


def _reserving_costs() -> bool:
    """Under `ulimit -v`, or where the system does not overcommit."""
    policy = Path("/proc/sys/vm/overcommit_memory")
    strict = policy.exists() and policy.read_text().strip() == "2"
    return strict or resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY


def installed() -> bool:
    return bool(_installed)


def trim() -> None:
    """Hand freed memory back to the system: the arena's, and malloc's."""
    for library in _installed:
        library.trim()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
