"""Graph capture and replay."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

from ..arrays.device import CPU, Device, recording
from ..errors import LaunchError
from .driver import driver
from .memory import Memory, heap
from .streams import NON_BLOCKING, Stream, current_stream, refuse_in_capture, this_thread


class Graph:
    """GPU work that is recorded once and replayed with one launch. It keeps alive the device arrays that it uses."""

    def __init__(self, device: object) -> None:
        self.device = Device.parse(device)
        if self.device == CPU:
            raise ValueError('Graph: device must be a GPU, got "cpu", where ops run at once; call them directly')
        self._stream = Stream(self.device, _flags=NON_BLOCKING)  # so other threads can go on using the default stream
        self._memory: set[Memory] = set()
        self._executable: Any = None

    @contextlib.contextmanager
    def capture(self) -> Iterator[Stream]:
        """Records this thread's ops and device copies, and does not run them. Gives the stream that records."""
        refuse_in_capture("Graph.capture")
        if self._executable is not None:
            raise RuntimeError("Graph.capture: this graph has been captured already; make another")
        call, shared = driver(self.device), heap(self.device)
        with shared.lock:
            call("StreamBeginCapture", self._stream.handle, call.relaxed_capture)  # relaxed, so that we may allocate
            shared.captures += 1
        this_thread.captured, recording.active = self._memory, True
        try:
            with self._stream:
                yield self._stream
        except BaseException:
            with contextlib.suppress(LaunchError):  # the first error says more
                call("GraphDestroy", self._end_capture())
            raise
        graph = self._end_capture()
        try:
            self._executable = call("GraphInstantiate", graph, 0)
            weakref.finalize(self, shared.retire, "GraphExecDestroy", self._executable)
        finally:
            shared.retire("GraphDestroy", graph)

    def _end_capture(self) -> Any:
        this_thread.captured, recording.active = None, False
        with (shared := heap(self.device)).lock:
            shared.captures -= 1
            return shared.driver("StreamEndCapture", self._stream.handle)

    def replay(self) -> None:
        """Queues the recorded work on the current stream."""
        if self._executable is None:
            raise RuntimeError("Graph.replay: nothing has been captured; use `with graph.capture():` first")
        refuse_in_capture("Graph.replay")
        driver(self.device)("GraphLaunch", self._executable, current_stream(self.device).handle)
