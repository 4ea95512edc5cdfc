"""A disk cache of the samples of large data sets, invalidated by any change to a file that they were read from."""

import gc
import hashlib
import json
import marshal
import os
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from facetrain.core.file_io import open_atomic
from facetrain.core.sample import ImageInfo, Sample, create_missing_landmarks
from facetrain.datasets.image_info import get_image_info
from facetrain.version import __version__

MIN_FILE_COUNT = 5000  # a smaller data set is read in about a second
# A file that changed this recently could change again and keep its timestamps: FAT's resolution is 2 s.
MIN_FILE_AGE_NS = 3 * 10**9
READ_ERROR = "cannot read "  # the start of the message of an I/O error, which may be transient

Metadata = dict[str, Any]  # JSON values


def get_cache_directory() -> Path:
    import platformdirs  # not in facetrain-inference

    return Path(os.environ.get("FACETRAIN_CACHE") or platformdirs.user_cache_dir("facetrain"))


def read_with_cache(
    key: object, dependencies: Sequence[str], read: Callable[[], tuple[list[Sample], Metadata]]
) -> tuple[list[Sample], Metadata]:
    """Return the result of `read()`, from the cache if no file in `dependencies` was added, removed or changed.

    A file counts as changed if its size, inode, modification time or status change time differs. Programs can restore
    the modification time, but not the status change time. An unusable cache is ignored.

    Args:
        key: Its `repr` identifies the reader and its options.
        dependencies: The paths of all the files that the result may depend on.
    """
    with pause_garbage_collection():
        if len(dependencies) < MIN_FILE_COUNT:
            return read()
        path = get_cache_directory() / "labels" / f"{hashlib.sha256(ascii(key).encode()).hexdigest()[:32]}.npz"
        fingerprint, is_settled = _compute_fingerprint([*dependencies, *map(str, Path(__file__).parent.rglob("*.py"))])
        with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(path) as arrays:
            if arrays["fingerprint"] == fingerprint:
                return _unpack_samples(arrays)
        samples, metadata = read()
        if is_settled and (packed_arrays := _pack_samples(samples, metadata)):
            with suppress(OSError), open_atomic(path) as file:
                np.savez(file, allow_pickle=False, fingerprint=fingerprint, **packed_arrays)
        return samples, metadata


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Parsing allocates millions of acyclic containers, which the cycle collector would traverse repeatedly."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def split_rows(array: np.ndarray, row_counts: Sequence[int]) -> list[np.ndarray]:
    """Return consecutive views of `array` with `row_counts` rows. It is several times faster than `np.split`."""
    return [array[start:end] for start, end in pairwise(accumulate(row_counts, initial=0))]


def _compute_fingerprint(paths: Sequence[str]) -> tuple[str, bool]:
    """Return a digest of the names and states of `paths`, and whether all are older than `MIN_FILE_AGE_NS`."""
    max_ctime_ns, states = time.time_ns() - MIN_FILE_AGE_NS, []
    for path in paths:
        try:
            status = os.stat(path)  # noqa: PTH116 (a `Path` for each file would double the time)
            states.append((status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino))
        except OSError:
            states.append((0, 0, 0, 0))
    content = marshal.dumps(
        (__version__, tuple(paths), tuple(states)), 2
    )  # version 2 does not depend on object identity
    return hashlib.sha256(content).hexdigest(), max(states)[0] <= max_ctime_ns


def _pack_samples(samples: Sequence[Sample], metadata: Metadata) -> dict[str, np.ndarray] | None:
    """Return `samples` as concatenated columns; None if they must not or cannot be stored."""
    infos = list(map(get_image_info, samples))
    errors = {index: info.error for index, info in enumerate(infos) if info.error}
    if not samples or any(READ_ERROR in message for message in (*errors.values(), *metadata.get("problems", ()))):
        return None
    first = samples[0]
    if any(sample.attributes.keys() != first.attributes.keys() for sample in samples):
        return None
    has_landmarks = [sample.landmarks.strides[0] != 0 for sample in samples]
    header = {
        "metadata": metadata,
        "names": [sample.name for sample in samples],
        "paths": [str(sample.path) for sample in samples],
        "sources": [str(sample.source) for sample in samples],
        "errors": list(errors.items()),
        "attribute_names": list(first.attributes),
        "class_names": first.class_names,
        "location_format": first.location_format,
    }
    columns: dict[str, list[Any]] = {
        "boxes": [sample.boxes for sample in samples],
        "ignore": [sample.ignore for sample in samples],
        "lines": [sample.lines for sample in samples],
        "class_ids": [sample.class_ids for sample in samples if sample.class_ids is not None],
        "landmarks": [sample.landmarks for sample, is_set in zip(samples, has_landmarks, strict=True) if is_set],
        "polygons": [sample.polygons for sample in samples if sample.polygons is not None],
    }
    columns |= {f"attribute_{name}": [sample.attributes[name] for sample in samples] for name in first.attributes}
    return {name: np.concatenate(arrays) for name, arrays in columns.items() if arrays} | {
        "header": np.frombuffer(json.dumps(header).encode(), np.uint8),
        "face_counts": np.array([len(sample.boxes) for sample in samples]),
        "has_landmarks": np.array(has_landmarks),
        "has_polygons": np.array([sample.polygons is not None for sample in samples]),
        "sizes": np.array([sample.size or (0, 0) for sample in samples]),
        "image_infos": np.array([info[:5] for info in infos]),
    }


def _unpack_samples(arrays: Any) -> tuple[list[Sample], Metadata]:
    header, face_counts = json.loads(arrays["header"].tobytes()), arrays["face_counts"].tolist()
    boxes, ignore, lines = (split_rows(arrays[name], face_counts) for name in ("boxes", "ignore", "lines"))
    class_ids = split_rows(arrays["class_ids"], face_counts) if "class_ids" in arrays else None
    attributes = {name: split_rows(arrays[f"attribute_{name}"], face_counts) for name in header["attribute_names"]}
    landmarks, polygons = (_unpack_optional_column(arrays, name, face_counts) for name in ("landmarks", "polygons"))
    errors, class_names = dict(header["errors"]), tuple(header["class_names"])
    sources = {source: Path(source) for source in set(header["sources"])}
    images = zip(
        header["names"], header["paths"], arrays["sizes"].tolist(), arrays["image_infos"].tolist(), strict=True
    )
    samples = [
        Sample(
            name,
            Path(path),
            boxes[index],
            landmarks[index] if index in landmarks else create_missing_landmarks(face_counts[index]),
            ignore[index],
            (width, height) if width else None,
            {key: views[index] for key, views in attributes.items()},
            sources[header["sources"][index]],
            lines[index],
            class_ids=class_ids[index] if class_ids else None,
            class_names=class_names,
            polygons=polygons.get(index),
            image_info=ImageInfo._make((*info, errors.get(index))),
            location_format=header["location_format"],
        )
        for index, (name, path, (width, height), info) in enumerate(images)
    ]
    return samples, header["metadata"]


def _unpack_optional_column(arrays: Any, name: str, face_counts: Sequence[int]) -> dict[int, np.ndarray]:
    """Return the rows of a column that only some samples have, by the index of the sample."""
    indices = np.flatnonzero(arrays[f"has_{name}"]).tolist()
    views = split_rows(arrays[name], [face_counts[index] for index in indices]) if indices else []
    return dict(zip(indices, views, strict=True))
