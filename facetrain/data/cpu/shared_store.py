"""Passing objects between processes without copying their arrays."""

import io
import mmap
import os
import pickle
import tempfile
import weakref
from collections.abc import Iterable
from multiprocessing import reduction
from typing import Any, BinaryIO

import torch

ALIGNMENT_BYTES = 64


class SharedStore:
    """An immutable sequence of pickled values in an anonymous file. Pickling the store sends its descriptor only.

    On Linux the file is a memfd. Unlike `multiprocessing.shared_memory` and torch's shared tensors, it is not limited
    by the size of /dev/shm, and the kernel frees it with its last user, even after SIGKILL. POSIX only.
    """

    def __init__(self, values: Iterable[Any]) -> None:
        with _open_anonymous_file() as file:
            for value in values:
                _write_record(file, value)
            self._own_descriptor(os.dup(file.fileno()))

    def load_values(self) -> list[Any]:
        """Unpickle the values. Their arrays and tensors are views of the file, which they keep alive."""
        if not os.fstat(self.descriptor).st_size:
            return []  # mmap rejects an empty file
        mapping, values = mmap.mmap(self.descriptor, 0), []
        while mapping.tell() < len(mapping):
            values.append(_read_record(mapping))
        return values

    def _own_descriptor(self, descriptor: int) -> None:
        self.descriptor = descriptor
        # Not at exit, when a queue's feeder thread may still be pickling the store.
        weakref.finalize(self, os.close, descriptor).atexit = False

    def __getstate__(self) -> Any:
        return reduction.DupFd(self.descriptor)

    def __setstate__(self, duplicate: Any) -> None:
        self._own_descriptor(duplicate.detach())


class _TensorPickler(pickle.Pickler):
    """Pickles a CPU tensor as a NumPy array, because only those support out-of-band buffers."""

    def reducer_override(self, value: Any) -> Any:
        return (torch.from_numpy, (value.numpy(),)) if type(value) is torch.Tensor else NotImplemented


def _open_anonymous_file() -> BinaryIO:
    return os.fdopen(os.memfd_create("facetrain"), "w+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()


def _write_record(file: BinaryIO, value: Any) -> None:
    """Write a header of `(pickle, buffer sizes)`, then each out-of-band buffer at an aligned offset."""
    pickled, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    _TensorPickler(pickled, protocol=5, buffer_callback=buffers.append).dump(value)
    pickle.dump((pickled.getvalue(), [buffer.raw().nbytes for buffer in buffers]), file)
    for buffer in buffers:
        file.write(bytes(-file.tell() % ALIGNMENT_BYTES))
        file.write(buffer.raw())


def _read_record(mapping: mmap.mmap) -> Any:
    pickled, buffer_sizes = pickle.load(mapping)
    view, buffers = memoryview(mapping), []
    for size in buffer_sizes:
        offset = mapping.tell() + -mapping.tell() % ALIGNMENT_BYTES
        buffers.append(view[offset : offset + size])
        mapping.seek(offset + size)
    return pickle.loads(pickled, buffers=buffers)
