"""Runs batches on local processes or a Dask cluster, by the same loop, and outlives the death of a worker."""

import multiprocessing
import os
import re
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, ProcessPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace

from runlore.errors import RunloreError
from runlore.scan.rows import Batch, Result, failure, work
from runlore.words import first_line

_BATCHES_PER_WORKER = 3
_TRIES_ALONE = 2
_CONNECT_SECONDS = 10


@dataclass
class Pool:
    executor: Executor
    workers: int
    # The error that says that a worker died, and what gives a working executor after it.
    death: type[BaseException]
    revive: Callable[[Executor], Executor]


def results_of(batches: Iterator[Batch], pool: Pool) -> Iterator[list[Result]]:
    """In any order. Only a few batches are under way at once, so memory does not grow with their number."""
    running: dict[Future[list[Result]], Batch] = {}
    while True:
        while len(running) < _BATCHES_PER_WORKER * pool.workers and (batch := next(batches, None)):
            running[_submit(pool, batch)] = batch
        if not running:
            return
        done = wait(running, return_when=FIRST_COMPLETED).done
        if any(isinstance(future.exception(), pool.death) for future in done):
            done = wait(running).done
        lost = []
        for future in done:
            batch = running.pop(future)
            if isinstance(future.exception(), pool.death):
                lost.append(batch)
            else:
                yield _outcome(future)
        if lost:
            pool.executor = pool.revive(pool.executor)
        for batch in lost:
            yield [_alone(pool, replace(batch, tasks=[task])) for task in batch.tasks]


def _alone(pool: Pool, batch: Batch) -> Result:
    """With nothing else under way, a run that kills its worker gives itself away."""
    for _ in range(_TRIES_ALONE):
        future = _submit(pool, batch)
        if not isinstance(future.exception(), pool.death):
            return _outcome(future)[0]
        pool.executor = pool.revive(pool.executor)
    return failure(batch.tasks[0].folder, "each worker that read it died, perhaps for lack of memory")


def _submit(pool: Pool, batch: Batch) -> Future[list[Result]]:
    try:
        with _interrupts_held():
            return pool.executor.submit(work, batch)
    except BrokenExecutor as error:
        refused: Future[list[Result]] = Future()
        refused.set_exception(error)
        return refused


@contextmanager
def _interrupts_held() -> Iterator[None]:
    """A worker that starts meanwhile inherits the mask, and so is deaf to Ctrl-C from its first import on."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT}) if os.name == "posix" else None
    try:
        yield
    finally:
        if before is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _outcome(future: Future[list[Result]]) -> list[Result]:
    if error := future.exception():
        raise RunloreError(
            f"a worker failed ({first_line(error)}). Each needs this runlore. Run the command again to go on"
        )
    return future.result()


@contextmanager
def local_pool(workers: int) -> Iterator[Pool]:
    def revive(old: Executor | None) -> Executor:
        if old:
            old.shutdown(wait=False)
        # Not forked, since fsspec and Arrow keep threads.
        return ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _serve_parent)

    pool = Pool(revive(None), workers, BrokenExecutor, revive)
    try:
        yield pool
    finally:
        pool.executor.shutdown(cancel_futures=True)


def _serve_parent() -> None:
    """Ctrl-C is the parent's to handle, and a worker must not outlive a parent that was killed."""

    def follow() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=follow, daemon=True).start()


@contextmanager
def dask_pool(address: str) -> Iterator[Pool]:
    from distributed import Client, KilledWorker

    if not re.fullmatch(r"(?:(?:tcp|tls|ws|wss|ucx)://)?(?:[\w.-]+|\[[\da-fA-F:]+\]):\d{1,5}/?", address):
        raise RunloreError(f"--scheduler takes an address such as tcp://host:8786, not {address!r}")
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise RunloreError(f"no Dask scheduler answers at {address} ({first_line(error)})") from None
    with client:
        # Dask itself runs a dead worker's tasks again, and gives up only on one that has killed several.
        threads = max(sum(client.nthreads().values()), 2)
        yield Pool(client.get_executor(pure=False), threads, KilledWorker, lambda same: same)
