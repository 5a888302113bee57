"""Tunes glibc's allocator for tensors on the CPU. Elsewhere, and on a GPU, nothing is touched.

By default a large block goes back to the system when it is freed, so every micro-batch pays for
fresh pages, and 4 KiB pages slow the reading of weights. Instead tensors stay in the heap, on huge pages.
"""

import ctypes
import mmap
import platform
import resource

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def renew_heap(room: int) -> None:
    """Hand freed pages back, and make the next `room` bytes huge pages. Only what is used is resident."""
    if platform.libc_ver()[0] != "glibc" or resource.getrlimit(resource.RLIMIT_AS)[0] >= 0:
        return  # under `ulimit -v`, room that is never used would count too
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, -1)  # never by itself
    libc.malloc_trim(0)
    if block := libc.malloc(ctypes.c_size_t(room)):
        start = ctypes.c_void_p(block - block % mmap.PAGESIZE)
        libc.madvise(start, ctypes.c_size_t(room), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(block))
