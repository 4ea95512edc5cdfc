"""Worker processes: the shared image cache, and shutdown."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from support.batches import build_augmentation
from support.helpers import REPO

from facetrain import FacetrainError
from facetrain.data.cpu.image_cache import ImageCache
from facetrain.data.cpu.shared_store import SharedStore
from facetrain.data.cpu.source import BatchBlockDataset, CpuBatchSource
from facetrain.datasets.public.demo import Demo

IMAGE_COUNT = 8
OVERRIDES = ["model=blazeface_nas", "augment.batches=[{side:64,images:4}]", "augment.crops_per_image=2"]


class DecodeLoggingCache(ImageCache):
    """Appends the index of each image that any process decodes to decodes.log."""

    def _decode_image(self, index):
        with Path("decodes.log").open("a") as log_file:
            print(index, file=log_file)
        return super()._decode_image(index)


@pytest.fixture
def samples(demo):
    return Demo(demo).read_samples("train")[:IMAGE_COUNT]


@pytest.fixture
def set_start_method():
    previous_method = multiprocessing.get_start_method()
    yield lambda method: multiprocessing.set_start_method(method, force=True)
    multiprocessing.set_start_method(previous_method, force=True)


def load_batches(image_cache, worker_count, batch_count=48):
    augment = build_augmentation("mosaic_anchors", batches=[{"side": 64, "images": 4}], crops_per_image=2)
    with closing(CpuBatchSource(BatchBlockDataset(image_cache, augment, 0), worker_count).iterate_batches()) as batches:
        return list(islice(batches, batch_count))


def has_worker(process):
    with suppress(psutil.NoSuchProcess):  # libraries run short-lived commands when they are imported
        return any("--multiprocessing-fork" in child.cmdline() for child in process.children())
    return False


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_workers_decode_no_cached_image_and_give_the_same_batches(set_start_method, samples):
    set_start_method("forkserver")  # which `load_items` replaces by spawn
    batches = load_batches(DecodeLoggingCache(samples, capacity_bytes=1e9), worker_count=2)
    assert sorted(map(int, Path("decodes.log").read_text().split())) == list(range(IMAGE_COUNT))
    torch.testing.assert_close(batches, load_batches(ImageCache(samples), 0), rtol=0, atol=0, equal_nan=True)
    assert not any(images.is_shared() for images, _ in batches)  # torch's shared tensors would fill /dev/shm


def test_fill_caches_every_pyramid_level_within_the_limit_and_skips_unreadable_images(samples):
    image_cache = ImageCache([replace(samples[0], path=Path("missing.jpg")), *samples], capacity_bytes=2e6)
    image_cache.fill(thread_count=2)
    assert image_cache.unreadable_indices == {0} and 0 < len(image_cache.images) < IMAGE_COUNT
    assert os.fstat(image_cache.store.descriptor).st_size < 2.01e6
    for image in image_cache.images.values():
        assert not image.get_level(image.select_level(1e9)).flags.owndata


def test_an_error_in_a_worker_stops_the_workers(samples):
    missing_sample = replace(samples[0], path=Path("missing.jpg"))
    with pytest.raises(FacetrainError, match="no training image can be read") as raised:
        load_batches(ImageCache([missing_sample]), worker_count=1)
    assert raised.tb and not multiprocessing.active_children()


@pytest.mark.parametrize("has_memfd", [True, False])
def test_shared_store_returns_views_of_one_copy(has_memfd, monkeypatch):
    if not has_memfd:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    store = SharedStore([np.arange(3), "text", torch.zeros(0, 4)])
    store.load_values()[0][1] = 7
    array, text, empty_tensor = store.load_values()
    assert (array.tolist(), text, empty_tensor.shape) == ([0, 7, 2], "text", (0, 4))
    assert SharedStore([]).load_values() == []


def test_shared_store_keeps_its_descriptor_open_during_interpreter_exit():
    script = """
import atexit
atexit.register(lambda: print(store.load_values()))  # registered first, so it runs last
from facetrain.data.cpu.shared_store import SharedStore
store = SharedStore([1])"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[1]\n"


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_while_workers_start_leaves_no_traceback_and_no_process(signal_number, demo):
    """test_training.py signals a run that is further on. The cache has no name, so only a process can leak it."""
    arguments = [*OVERRIDES, "data=demo", f"data.root={demo}", "steps=1000000", "loader.workers=1", "run_dir=run"]
    command = [sys.executable, REPO / "train.py", *arguments]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            wait_until(lambda: has_worker(process) or process.poll() is not None)
            time.sleep(0.5)  # the worker has been sent its arguments, and is importing torch
            (os.killpg if signal_number == signal.SIGTERM else os.kill)(process.pid, signal_number)
            stderr = process.communicate(timeout=120)[1]  # returns once no child process holds the pipe
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert "Traceback" not in stderr
    if signal_number == signal.SIGTERM:
        assert process.returncode == 143 and "leaked" not in stderr and Path("run/last.ckpt").is_file()
