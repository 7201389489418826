"""GPU memory. Each stream has a pool: work on one stream runs in order, so a dropped block is reused there at once."""

import collections
import contextlib
import functools
import threading
import weakref
from typing import Any

from ..arrays import host_scratch
from ..arrays.device import CPU, Device
from ..gpu_queries import outside_capture_rules
from .driver import driver

_RETIRED_BYTES, _RETIRED_COUNT = 1 << 28, 256  # how much may await destruction before it is worth a synchronisation


class Heap:
    """A device's pools, and what can be destroyed only once the device is idle."""

    def __init__(self, device: Device) -> None:
        self.driver = driver(device)
        self.pools: weakref.WeakSet[Pool] = weakref.WeakSet()
        self.captures = 0
        self.lock = threading.RLock()  # over `pools` and `captures`
        self._retired: collections.deque[tuple[str, Any, int]] = collections.deque()

    def retire(self, destructor: str, handle: Any, nbytes: int = 0) -> None:
        """Safe in a finaliser, which may run in the middle of a capture."""
        self._retired.append((destructor, handle, nbytes))

    def collect_if_due(self) -> None:
        retired = self._retired.copy()
        if len(retired) > _RETIRED_COUNT or sum(nbytes for _, _, nbytes in retired) > _RETIRED_BYTES:
            self.collect()

    def collect(self, pools_too: bool = False) -> None:
        with self.lock:
            if self.captures:  # synchronising would break them
                return
            for pool in self.pools if pools_too else ():
                pool.drain()
            due = [self._retired.popleft() for _ in range(len(self._retired))]
            self.driver("CtxSynchronize")
            for destructor, handle, _ in due:
                self.driver(destructor, handle)

    def allocate(self, nbytes: int) -> int:
        self.collect_if_due()
        with outside_capture_rules(self.driver.device):
            with contextlib.suppress(MemoryError):
                return int(self.driver("MemAlloc", nbytes))
            self.collect(pools_too=True)
            try:
                return int(self.driver("MemAlloc", nbytes))
            except MemoryError:
                raise MemoryError(f"cannot allocate {nbytes:,} bytes on {self.driver.device}") from None


heap = functools.cache(Heap)


class Pool:
    def __init__(self, heap: Heap, stream: int, *, private: bool = False) -> None:
        """A private pool is a graph's. Its replays use the free blocks too, so nothing else may drain it."""
        self.heap, self.stream, self.private = heap, stream, private
        self.free: collections.defaultdict[int, list[int]] = collections.defaultdict(list)  # addresses by size
        if not private:
            with heap.lock:
                heap.pools.add(self)

    def drain(self) -> None:
        for size, blocks in self.free.copy().items():
            try:
                while True:
                    self.heap.retire("MemFree", blocks.pop(), size)
            except IndexError:  # testing first would race with an allocation
                pass

    __del__ = drain


class Memory:
    """The block under an array and its views. It is `shared` once any stream but its pool's may have used it."""

    __slots__ = ("nbytes", "pointer", "pool", "shared", "size")

    def __init__(self, pool: Pool, nbytes: int) -> None:
        step = 1 << max(nbytes.bit_length() - 4, 9)  # at most an eighth is wasted
        self.size = size = -(-nbytes // step) * step or step
        self.pointer = 0
        try:
            self.pointer = pool.free[size].pop()
        except IndexError:
            self.pointer = pool.heap.allocate(size)
        self.pool, self.nbytes, self.shared = pool, nbytes, False

    def __del__(self) -> None:
        if not self.pointer:
            return
        if not self.shared:
            self.pool.free[self.size].append(self.pointer)
        elif self.pool.private:  # replays still write to it: it goes with the pool, under a size that none asks for
            self.pool.free[self.size + 1].append(self.pointer)
        else:
            self.pool.heap.retire("MemFree", self.pointer, self.size)


def release_memory(device: object) -> None:
    """Waits for the device, and gives the memory of dropped arrays back to the driver or the system."""
    if (where := Device.parse(device)) == CPU:
        host_scratch.release()
    else:
        heap(where).collect(pools_too=True)
