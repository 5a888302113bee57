"""Tunes glibc's allocator for tensors on the CPU. Elsewhere, and on a GPU, nothing is touched.

By default freed memory soon goes back to the system, so every micro-batch pays for fresh pages, and
4 KiB pages slow the reading of weights. Instead tensors stay in the heap, on huge pages.
"""

import ctypes
import mmap
import platform
import resource

M_MXFAST, M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = 1, -1, -3
ROOM = 2**30  # no more: very large aligned blocks leave gaps in the heap that their like cannot reuse


def renew_heap() -> None:
    """Hand freed pages back, and make the next ROOM bytes huge pages. Only what is used is resident."""
    if platform.libc_ver()[0] != "glibc" or resource.getrlimit(resource.RLIMIT_AS)[0] >= 0:
        return  # under `ulimit -v`, room that is never used would count too
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    libc.mallopt(M_MMAP_THRESHOLD, 2**25)  # the most that glibc allows
    libc.mallopt(M_TRIM_THRESHOLD, -1)  # never by itself
    libc.mallopt(M_MXFAST, 0)  # small free blocks would keep large ones from merging
    libc.malloc_trim(0)
    size = 2**24
    blocks = [block for _ in range(ROOM // size) if (block := libc.malloc(size))]
    for block in blocks:
        libc.madvise(ctypes.c_void_p(block - block % mmap.PAGESIZE), size + mmap.PAGESIZE, mmap.MADV_HUGEPAGE)
    for block in blocks:
        libc.free(ctypes.c_void_p(block))
