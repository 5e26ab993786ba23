"""Loads a kernel's object file into this process and runs it on a pool of threads."""

import ctypes
import functools
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np

from tilewright.errors import LaunchError
from tilewright.runtime.devices.loader import LoadedObject
from tilewright.runtime.host import worker_count
from tilewright.runtime.signature import Code

# ctypes releases the GIL around a call of this type.
_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int32, ctypes.c_int32)
_SCRATCH_ALIGNMENT = 64

_this_thread = threading.local()


class CpuKernel:
    """A loaded kernel. Any number of threads may launch it at once."""

    def __init__(self, code: Code) -> None:
        self._loaded = LoadedObject(code.binary, code.entry)
        self._entry = _ENTRY(self._loaded.address)
        self._scratch_bytes = code.scratch_bytes

    def launch(self, words: bytes) -> None:
        """Run the kernel to its end, on packed arguments."""
        workers = worker_count()

        def work(worker: int) -> None:
            self._entry(words, _scratch(self._scratch_bytes), worker, workers)

        _pool().run(work, workers)


def _scratch(size: int) -> int:
    """The address of the calling thread's scratch, which grows and is kept between launches."""
    if size > getattr(_this_thread, "size", -1):
        try:
            _this_thread.memory = np.zeros(size + _SCRATCH_ALIGNMENT, np.uint8)
        except MemoryError:
            message = f"no memory for the {size} bytes of tiles of each thread; use smaller tiles"
            raise LaunchError(message) from None
        address = _this_thread.memory.ctypes.data
        _this_thread.address = address + -address % _SCRATCH_ALIGNMENT
        _this_thread.size = size
    return _this_thread.address


class _Pool:
    """Daemon threads, since `ThreadPoolExecutor` refuses work once the main thread has ended."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future, Callable[[], None]]] = queue.SimpleQueue()
        self._threads = 0
        self._growing = threading.Lock()

    def run(self, work: Callable[[int], None], count: int) -> None:
        """Call `work` on 0 to `count - 1`. The caller takes every share that no thread has."""
        self._grow(count - 1)
        futures: list[Future] = [Future() for _ in range(1, count)]
        try:
            for share, future in enumerate(futures, 1):
                self._jobs.put((future, functools.partial(work, share)))
            work(0)
            for share, future in enumerate(futures, 1):
                if future.cancel():
                    work(share)
            for future in futures:
                if not future.cancelled():
                    future.result()
        except BaseException:
            # Even after Ctrl-C, no thread may outlast the arrays that it writes.
            for future in [future for future in futures if not future.cancel()]:
                future.exception()
            raise

    def _grow(self, threads: int) -> None:
        with self._growing:
            while self._threads < threads:
                try:
                    threading.Thread(target=self._serve, name="tilewright", daemon=True).start()
                except RuntimeError:  # at a limit on threads, or at exit: callers do the work
                    return
                self._threads += 1

    def _serve(self) -> None:
        while True:
            self._do(*self._jobs.get())

    @staticmethod
    def _do(future: Future, job: Callable[[], None]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                job()
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(None)


@functools.cache
def _pool() -> _Pool:
    return _Pool()


# A forked child has none of its parent's threads.
os.register_at_fork(after_in_child=_pool.cache_clear)
