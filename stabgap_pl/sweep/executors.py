"""Where runs happen. Local processes and a Dask cluster are both a `concurrent.futures.Executor`."""

import multiprocessing
import os
import shutil
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import (
    FIRST_COMPLETED,
    BrokenExecutor,
    Executor,
    Future,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
    wait,
)
from typing import Any

from stabgap_pl.errors import InputError

_MOST_PROCESSES_ON_WINDOWS = 61  # ProcessPoolExecutor refuses more


class Workers:
    """An executor that is kept busy, and replaced if one of its processes dies."""

    def __init__(self, start: Callable[[], Executor], size: Callable[[], int], stop: Callable[[], None]) -> None:
        self._start, self._size, self._stop = start, size, stop
        self._executor = start()

    @property
    def size(self) -> int:
        return max(1, self._size())

    def close(self) -> None:
        self._executor.shutdown(wait=False)
        self._stop()

    def completed(self, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[tuple[Any, Future[Any]]]:
        """Each item with the future of `function(item)`, as they finish."""
        waiting, running = deque(items), dict[Future[Any], Any]()
        while waiting or running:
            while waiting and len(running) < self.size:
                item = waiting.popleft()
                running[self._submit(function, item)] = item
            done, _ = wait(running, timeout=5, return_when=FIRST_COMPLETED)  # a cluster may grow meanwhile
            if any(future.cancelled() for future in done):
                raise InputError("The cluster dropped the work. Finished runs are kept; the same command continues.")
            if any(isinstance(future.exception(), BrokenExecutor) for future in done):
                done, _ = wait(running)
            for future in done:
                item = running.pop(future)
                if isinstance(future.exception(), BrokenExecutor):  # alone, so that only the culprit fails again
                    future = self._submit(function, item)
                    wait([future])
                yield item, future

    def _submit(self, function: Callable[[Any], Any], item: Any) -> Future[Any]:
        try:
            return self._executor.submit(function, item)
        except BrokenExecutor:
            self._executor = self._start()
            return self._executor.submit(function, item)


def local_workers(count: int | None, threads: int, most: int, accelerators: set[str]) -> Workers:
    """One process for each GPU that the runs may use, or for each `threads` cores. With `count` 0, this process."""
    if count == 0:
        return Workers(lambda: ThreadPoolExecutor(1), lambda: 1, lambda: None)
    gpus, context = _gpus() if accelerators - {"cpu"} else [], multiprocessing.get_context("spawn")
    cores = os.process_cpu_count() or 1
    usual = len(gpus) or (max(1, cores // threads) if accelerators <= {"cpu", "auto"} else 1)
    size = min(count or usual, most, _MOST_PROCESSES_ON_WINDOWS if sys.platform == "win32" else most)
    others = set(multiprocessing.active_children())

    def start() -> Executor:
        return ProcessPoolExecutor(size, context, _start_worker, (context.Value("i", 0), gpus, threads))

    def stop() -> None:
        for process in set(multiprocessing.active_children()) - others:
            process.kill()

    return Workers(start, lambda: size, stop)


def dask_workers(address: str) -> Workers:
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError("--scheduler needs Dask: install stabgap with the extra [dask].") from error
    try:
        client = Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {address}.") from error
    return Workers(lambda: client.get_executor(pure=False), lambda: len(client.nthreads()), client.close)


def _gpus() -> list[str]:
    if shutil.which("nvidia-smi") is None:  # spares this process the import
        return []
    import torch

    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = torch.cuda.device_count()
    return visible.split(",")[:count] if visible else [str(index) for index in range(count)]


def _start_worker(started: Any, gpus: list[str], threads: int) -> None:
    with started.get_lock():
        index, started.value = started.value, started.value + 1
    if gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus[index % len(gpus)]
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(threads)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the sweep answers Ctrl-C
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
