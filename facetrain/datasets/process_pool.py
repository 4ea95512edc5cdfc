"""Reading the files of a large data set on several cores. Parsing holds the GIL, so this takes processes."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import batched
from typing import Any

from facetrain.core.parallel import get_cpu_count

MIN_IMAGE_COUNT = 20_000  # a smaller data set is read in a few seconds
MAX_WORKER_COUNT = 8
CHUNK_LENGTH = 1024

# `map_chunks(function, items)` starts `function(context, chunk)` for each chunk, and yields the results in order.
ChunkMapper = Callable[[Callable[[Any, Any], Any], Sequence[Any]], Iterator[Any]]

_worker_context: Any = None


@contextmanager
def open_process_pool(context: object, image_count: int) -> Iterator[ChunkMapper | None]:
    """Yield a `ChunkMapper` whose workers have a copy of `context`; or None if a pool is not worthwhile or not safe.

    The workers are forked. Other start methods would import the main module, and with it torch, in each worker.
    """
    worker_count = min(get_cpu_count(), MAX_WORKER_COUNT)
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    if image_count < MIN_IMAGE_COUNT or worker_count < 2 or not can_fork:
        yield None
        return
    pool = ProcessPoolExecutor(worker_count, multiprocessing.get_context("fork"), _initialize_worker, (context,))
    try:
        yield lambda function, items: pool.map(partial(_call_with_context, function), batched(items, CHUNK_LENGTH))
    finally:
        pool.shutdown(cancel_futures=True)


def _initialize_worker(context: object) -> None:
    global _worker_context
    _worker_context = context
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent shuts the pool down
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _call_with_context(function: Callable[[Any, Any], Any], chunk: object) -> Any:
    return function(_worker_context, chunk)
