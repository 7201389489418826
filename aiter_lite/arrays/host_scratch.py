"""Workspaces in host memory. malloc maps a large one anew each time, and paging it in can add half to a call."""

import collections
import weakref

import numpy as np

from .view import Host

LEAST_KEPT, MOST_KEPT = 16 << 20, 256 << 20
_idle: collections.deque[Host] = collections.deque(maxlen=1)


def take(size: int) -> Host:
    """Exactly so many bytes, since a workspace's size may decide the order of a sum."""
    if not LEAST_KEPT <= size <= MOST_KEPT:
        return np.empty(size, np.uint8)
    try:
        memory = _idle.pop()
    except IndexError:
        memory = np.empty(size, np.uint8)
    if len(memory) < size:
        memory = np.empty(size, np.uint8)
    lent = np.frombuffer(memory.data, np.uint8, size)  # unlike a slice, it lives as long as its views do
    weakref.finalize(lent, _idle.append, memory)
    return lent


def release() -> None:
    _idle.clear()
