"""Expanding a user's sources to inputs, with output names that do not collide."""

import glob
import logging
import os
import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from facetrain.core.errors import FacetrainError
from facetrain.core.image_reader import open_image
from facetrain.core.image_writer import can_keep_format
from facetrain.core.listing import get_suffix, walk_directory
from facetrain.media.jobs.file_types import FileKind, classify_file
from facetrain.media.jobs.options import DIRECTORY_NAMES, RECORDS_NAME
from facetrain.media.sources import Source, Stream, parse_source
from facetrain.storage.output_directory import ARCHIVE_DIRECTORY

log = logging.getLogger(__name__)

H264_SUFFIXES = {".mp4", ".m4v", ".mov", ".mkv"}  # the copy of any other video is Matroska
MANIFEST_NAME = ".{}.facetrain"  # beside a directory of results, which it also marks as written by `detect`


class Input(NamedTuple):
    """A file or stream to process.

    Attributes:
        name: The path of its copies, within each directory of results.
        argument: The resolved file, directory or pattern that selected it.
        signature: A file's resolved path, size and modification time; empty if it does not exist. A stream's is unique.
    """

    source: Path | Stream
    name: str
    kind: FileKind
    argument: str
    signature: str

    @property
    def is_video(self) -> bool:
        return self.kind == "video"

    @property
    def is_stream(self) -> bool:
        return isinstance(self.source, Stream)


def find_inputs(sources: Sequence[Source], output_directory: Path, directory_names: Sequence[str]) -> list[Input]:
    """Streams, files, the images and videos under directories, and the matches of patterns, without earlier results.

    Args:
        directory_names: The subdirectories of `output_directory` that the job writes. No input may be in one.
    """
    written_prefixes = tuple(os.path.realpath(output_directory / name) + os.sep for name in directory_names)
    archive_prefix = os.path.realpath(output_directory / ARCHIVE_DIRECTORY) + os.sep
    results_pattern = _compile_results_pattern(output_directory, archive_prefix)
    records_path = os.path.realpath(output_directory / RECORDS_NAME)
    inputs, seen_paths, name_counts, skipped_counts = [], set(), Counter[str](), Counter[str]()
    parsed_sources = list(map(parse_source, sources))
    for source in parsed_sources:
        if isinstance(source, Stream):
            if source.kind in ("camera", "rtsp") and source is not parsed_sources[-1]:
                raise FacetrainError(f"{source} does not end, so it must be the last source; run a job for each camera")
            name = _make_unique_name(f"{source.file_stem}.mkv", name_counts)
            inputs.append(Input(source, name, "video", str(source), f"{source}:{time.time_ns()}"))
            continue
        argument = os.path.realpath(source)
        names_results = results_pattern.match(argument + os.sep) or (argument + os.sep).startswith(archive_prefix)
        for path, name in _expand_path(source):
            real_path = os.path.realpath(path)
            if real_path in seen_paths or (results_pattern.match(real_path) and not names_results):
                continue
            if (kind := classify_file(path)) == "other" and path != source:
                skipped_counts[path.suffix.lower() or "without a suffix"] += real_path != records_path
                continue
            if real_path.startswith(written_prefixes) or real_path == records_path:
                raise FacetrainError(f"{path} is where the results would be written; choose another --output")
            seen_paths.add(real_path)
            kind = "unsupported" if kind == "other" else kind
            name = _make_unique_name(name + _choose_added_suffix(path, kind), name_counts)
            inputs.append(Input(path, name, kind, argument, _read_signature(real_path)))
    if not any(job_input.signature for job_input in inputs):  # a typo must not replace earlier results
        paths = ", ".join(map(str, parsed_sources))
        raise FacetrainError(f"no image or video is at {paths}; name files, directories or streams")
    if skipped := ", ".join(f"{count} {name}" for name, count in skipped_counts.items() if count):
        log.info("Skipping files that are not images or videos: %s", skipped)
    return inputs


def _compile_results_pattern(output_directory: Path, archive_prefix: str) -> re.Pattern[str]:
    """A pattern that matches the resolved paths of earlier jobs' results, archived ones included."""
    names = [name for name in DIRECTORY_NAMES if (output_directory / MANIFEST_NAME.format(name)).exists()]
    prefixes = [re.escape(os.path.realpath(output_directory / name) + os.sep) for name in names]
    return re.compile("|".join([*prefixes, re.escape(archive_prefix) + r"\d{8}-\d{6}"]))


def _read_signature(real_path: str) -> str:
    try:
        status = Path(real_path).stat()
    except OSError:
        return ""
    return f"{real_path}:{status.st_size}:{status.st_mtime_ns}"


def _choose_added_suffix(path: Path, kind: FileKind) -> str:
    """What is appended to the name of a copy that cannot have its source's format."""
    if kind == "video":
        return "" if get_suffix(path.name) in H264_SUFFIXES else ".mkv"
    if can_keep_format(path.name):
        return ""
    with suppress(FacetrainError), open_image(path) as reader:  # the job reports an unreadable file
        if len(reader.find_frame_indices()[0]) > 1 and "duration" not in reader.header.info:
            return ".tif"  # pages may differ in size
    return ".png"


def _expand_path(path: Path) -> Iterator[tuple[Path, str]]:
    """Each file, with its name relative to `path`. A missing path is kept, so that the job reports it."""
    if path.is_dir():
        yield from ((path / name, name) for name in walk_directory(path))
    elif not path.exists() and (matches := sorted(glob.glob(str(path), recursive=True))):  # noqa: PTH207
        wildcard_index = next((index for index, part in enumerate(path.parts) if glob.has_magic(part)), 0)
        for match in map(Path, matches):
            prefix = "/".join(part for part in match.parts[wildcard_index:] if part != "..")
            names = (f"/{name}" for name in walk_directory(match)) if match.is_dir() else [""]
            yield from ((Path(f"{match}{name}"), f"{prefix}{name}".lstrip("/")) for name in names)
    else:
        yield path, path.name


def _make_unique_name(name: str, name_counts: Counter[str]) -> str:
    path, unique_name = PurePosixPath(name), name
    while name_counts[unique_name.casefold()]:
        name_counts[name.casefold()] += 1
        unique_name = str(path.with_stem(f"{path.stem}-{name_counts[name.casefold()]}"))
    name_counts[unique_name.casefold()] += 1
    return unique_name
