"""Loading a dataset's items in worker processes."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from multiprocessing import resource_tracker
from typing import Any

from torch.utils.data import DataLoader, Dataset

from facetrain.core.allocator import keep_freed_memory
from facetrain.data.cpu.shared_store import SharedStore


def load_items[Item](dataset: Dataset[Item], indices: Iterable[int], worker_count: int) -> Generator[Item]:
    """Yield `dataset[index]` for each of `indices`, in order. Closing the generator stops the workers.

    The workers block SIGINT and SIGTERM: a terminal or a scheduler signals the whole process group, and the parent
    needs them until it has saved a checkpoint.
    """
    if not worker_count or os.name != "posix":  # workers need descriptor passing and signal masks
        yield from map(dataset.__getitem__, indices)
        return
    # torch's workers exit when their parent process does, and under forkserver that is the server. SIGTERM would
    # kill the server and so the workers, while SIGKILL of the training process would leave both running.
    start_method = "fork" if multiprocessing.get_start_method() == "fork" else "spawn"
    if start_method == "spawn":
        resource_tracker.ensure_running()  # on Python 3.12, starting it unblocks both signals
    with _block_stop_signals():
        stores: Any = iter(
            DataLoader(
                _WorkerDataset(dataset),
                batch_size=None,
                sampler=indices,
                num_workers=worker_count,
                worker_init_fn=_initialize_worker,
                multiprocessing_context=start_method,
            )
        )
    try:
        # Wait for an item from each worker: one that is still starting at shutdown fails on the unlinked semaphores.
        first_stores = iter(list(islice(stores, worker_count)))
        for store in chain(first_stores, stores):
            yield from store.load_values()
    finally:
        stores._shutdown_workers()  # torch leaves this to `__del__`, which an exception's traceback postpones


class _WorkerDataset(Dataset[SharedStore]):
    """Transfers a dataset to the workers, and each item back, in a `SharedStore`.

    Through the pipe, a large dataset would block the parent until each worker in turn had imported torch.
    """

    def __init__(self, dataset: Dataset[Any]) -> None:
        self.dataset = dataset
        self.sent_stores: list[SharedStore] = []  # a descriptor must stay open until its worker has been spawned

    def __getitem__(self, index: int) -> SharedStore:
        return SharedStore([self.dataset[index]])

    def __getstate__(self) -> SharedStore:
        self.sent_stores.append(SharedStore([self.dataset]))
        return self.sent_stores[-1]

    def __setstate__(self, store: SharedStore) -> None:
        (self.dataset,) = store.load_values()


@contextmanager
def _block_stop_signals() -> Iterator[None]:
    """Child processes inherit the signal mask, so they are protected from their first instruction."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _initialize_worker(_worker_index: int) -> None:
    if (parent := multiprocessing.parent_process()) and not parent.is_alive():
        sys.exit()  # killed while this worker was importing, before torch began to watch it
    keep_freed_memory()  # a spawned process does not inherit the parent's allocator settings
