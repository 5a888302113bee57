"""Compiles the C++ in `csrc/` on first use, into the user's cache, and loads it."""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from ...files import cache_home

SOURCES = Path(__file__).with_name("csrc")
FLAGS = "-O3 -std=gnu++17 -fopenmp -fno-math-errno -Wno-ignored-attributes -Wl,-Bsymbolic"
NEEDS = {"AVX-512": "avx512f avx512bw avx512vl avx512dq fma bmi2", "AVX2": "avx2 fma"}  # the best first
NUMBER_TYPES = {"i64": ctypes.c_int64, "double": ctypes.c_double}  # every other argument is a pointer
CHECKSUM_BYTES = 32


@functools.cache
def _features() -> set[str]:
    cpuinfo = Path("/proc/cpuinfo")
    return set(cpuinfo.read_text().split()) if cpuinfo.exists() else set()


def has_bf16_instructions() -> bool:
    return "avx512_bf16" in _features()


def has_matrix_unit() -> bool:
    """True if this process may use AMX. Linux ends one that uses it without asking first, so this asks."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    present = {"amx_bf16", "avx512_bf16"} <= _features()
    return present and ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0


@functools.cache
def instruction_set() -> str:
    for name, features in NEEDS.items():
        if _features() >= set(features.split()):
            return name
    raise OSError("they need Linux and a CPU with AVX2")


@functools.cache
def library(bf16: bool) -> ctypes.CDLL:
    """Returns the kernels for bf16 or for fp32. Raises OSError, with the cause, if they cannot be built."""
    flags = FLAGS.split()
    flags += [f"-m{feature}" for feature in NEEDS[instruction_set()].split()]
    if bf16:
        flags.append("-DVALUE_IS_BF16")
    if bf16 and has_bf16_instructions():
        flags.append("-mavx512bf16")
    if bf16 and has_matrix_unit():
        flags.append("-DMATRIX_UNIT")
    units = sorted(SOURCES.glob("*.cpp"))
    loaded = compiled([unit.name for unit in units], flags)
    for unit in units:
        for name, types in exported_functions(unit.read_text(encoding="utf-8")).items():
            function = getattr(loaded, name)
            function.argtypes = types
            function.restype = None
    return loaded


def exported_functions(source: str) -> dict[str, list[Any]]:
    """Returns the argument types of each function that a C++ file defines from its `extern "C"` on."""
    exported = source.partition('extern "C"')[2]
    definitions = re.findall(r'^(?:extern "C")? ?void (\w+)\(([^)]*)\) \{', exported, re.MULTILINE)
    return {name: [*map(_argument_type, arguments.split(","))] for name, arguments in definitions}


def _argument_type(declaration: str) -> Any:
    """Returns the ctypes type for a declaration such as `const Value* x` or `i64 rows`."""
    if "*" in declaration:
        return ctypes.c_void_p
    return NUMBER_TYPES[declaration.split()[0]]


def compiled(units: list[str], flags: list[str]) -> ctypes.CDLL:
    """Returns the library that these files make. It is built once for each content and set of flags."""
    sources = [SOURCES / name for name in units]
    digest = hashlib.sha256(repr(flags).encode())
    for path in [*sources, *sorted(SOURCES.glob("*.h"))]:
        digest.update(path.read_bytes())
    cache = cache_home()
    target = cache / f"kernels-{digest.hexdigest()[:16]}.so"
    if not _is_whole(target):
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as folder:  # other processes may be building it too
            built = Path(folder, target.name)
            compiler = os.environ.get("CXX", "c++").split()
            command = [*compiler, *map(str, sources), "-shared", "-fPIC", *flags, "-o", str(built)]
            result = subprocess.run(command, capture_output=True, text=True)
            if result.returncode:
                raise OSError(f"{compiler[0]} could not compile them: {result.stderr.strip()[:300]}")
            content = built.read_bytes()
            built.write_bytes(content + hashlib.sha256(content).digest())  # the loader ignores what follows
            built.replace(target)
    return ctypes.CDLL(str(target))


def _is_whole(library: Path) -> bool:
    """True if the file ends in its own checksum. Loading one that a crash cut short is a bus error."""
    content = library.read_bytes() if library.exists() else b""
    return hashlib.sha256(content[:-CHECKSUM_BYTES]).digest() == content[-CHECKSUM_BYTES:]
