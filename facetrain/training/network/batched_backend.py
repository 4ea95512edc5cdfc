"""Batching the images of concurrent `Detector` calls, for validation on an accelerator."""

import threading
from concurrent.futures import Future

import numpy as np

from facetrain.inference.backends.base import Backend, Candidates

MAX_BATCH_PIXELS = 16_000_000


class BatchedBackend:
    """While `backend` runs, other threads' calls queue up; those with equal shapes then run as one batch."""

    threads = 1  # so that a detector has one worker per core, to decode and suppress

    def __init__(self, backend: Backend) -> None:
        self.backend, self.spec, self.runtime = backend, backend.spec, backend.runtime
        self._queue: dict[Future[Candidates], np.ndarray] = {}
        self._lock = threading.Lock()

    def __call__(self, images: np.ndarray) -> Candidates:
        future: Future[Candidates] = Future()
        self._queue[future] = images
        with self._lock:
            if not future.done():
                self._run_batch(future)
        return future.result()

    def _run_batch(self, first: Future[Candidates]) -> None:
        shape = self._queue[first].shape
        others = [future for future, images in self._queue.copy().items() if images.shape == shape and future != first]
        futures = [first, *others][: max(1, MAX_BATCH_PIXELS // int(np.prod(shape[:3])))]
        try:
            columns = self.backend(np.concatenate([self._queue.pop(future) for future in futures]))
        except Exception as error:
            for future in futures:
                future.set_exception(error)
            return
        for index, future in enumerate(futures):
            rows = slice(index * shape[0], (index + 1) * shape[0])
            future.set_result(Candidates._make(None if column is None else column[rows] for column in columns))
