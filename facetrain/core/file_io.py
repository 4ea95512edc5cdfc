"""Reading text files, and writing files atomically."""

import errno
import hashlib
import io
import os
import uuid
import zlib
from collections.abc import Buffer, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from facetrain.core.errors import FacetrainError

MAX_TEXT_BYTES = 1 << 30  # twice the size of 1.6 million boxes as indented JSON
PREFETCH_BYTES, PREFETCH_FILE_COUNT = 1 << 14, 256


def read_text(path: str | Path) -> str:
    """Return the content of a UTF-8 file, without a byte-order mark and with "\\n" as the line ending."""
    try:
        with io.FileIO(path) as file:
            if os.fstat(file.fileno()).st_size > MAX_TEXT_BYTES:
                raise FacetrainError(f"{path} is over the limit of {MAX_TEXT_BYTES >> 20} MB for a text file; split it")
            text = file.readall().decode().removeprefix("\ufeff")
    except (OSError, UnicodeDecodeError):
        with name_read_errors(path):  # entered on failure only, as a data set may have a million small files
            raise
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def read_lines(path: str | Path) -> list[tuple[int, str]]:
    """Return `(line_number, stripped_text)` of the lines that are not blank. Numbers start at 1."""
    return [(number, text) for number, line in enumerate(read_text(path).split("\n"), 1) if (text := line.strip())]


@contextmanager
def name_read_errors(path: str | Path) -> Iterator[None]:
    """Raise an I/O or decoding error of the block as a `FacetrainError` for `path`."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise FacetrainError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from error
    except OSError as error:
        raise FacetrainError(f"cannot read {path}: {error.strerror}; check the path") from error


def prefetch_files(paths: Iterable[str | Path]) -> None:
    """Start asynchronous reads of the start and the end of each file, so that their disk latencies overlap."""
    for path in paths if hasattr(os, "posix_fadvise") else ():
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                os.posix_fadvise(descriptor, 0, PREFETCH_BYTES, os.POSIX_FADV_WILLNEED)
                if (size := os.lseek(descriptor, 0, os.SEEK_END)) > PREFETCH_BYTES:
                    os.posix_fadvise(descriptor, size - PREFETCH_BYTES // 4, 0, os.POSIX_FADV_WILLNEED)
            finally:
                os.close(descriptor)
        except OSError:  # the reader reports the file
            continue


class WriteError(FacetrainError, OSError):
    """The file `path` could not be written. `cause` is the operating system's error."""

    def __init__(self, path: Path, cause: OSError) -> None:
        super().__init__(f"cannot write {path}: {cause.strerror or cause}; free disk space or choose another path")
        self.path, self.cause = path, cause

    def __reduce__(self) -> tuple[type, tuple[Path, OSError]]:
        return type(self), (self.path, self.cause)


@contextmanager
def name_write_errors(path: Path) -> Iterator[None]:
    """Raise an `OSError` of the block as a `WriteError` for `path`; that of a failed `write()` has no file name."""
    try:
        yield
    except WriteError:
        raise
    except OSError as error:
        raise WriteError(path, error) from error


@contextmanager
def name_full_disk(directory: Path) -> Iterator[None]:
    """Name `directory` in a full-disk error without a file name, as a library that writes there raises it."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT) and not error.filename:
            raise WriteError(directory, error) from error
        raise


class _PartialFile(io.FileIO):
    """A hidden file beside `target_path`. Its write errors name `target_path`, also while other files are open."""

    def __init__(self, target_path: Path) -> None:
        self.target_path = target_path
        self.path = target_path.with_name(f"{_get_partial_prefix(target_path)}{uuid.uuid4().hex}.part")
        super().__init__(self.path, "w")

    def write(self, content: Buffer) -> int:
        with name_write_errors(self.target_path):
            return super().write(content)


def _get_partial_prefix(path: Path) -> str:
    return f".{zlib.crc32(os.fsencode(path.name)):08x}"  # `path.name` itself may be at the length limit already


def remove_partial_files(path: Path) -> None:
    """Delete what `open_atomic(path)` left when its process was killed. This lists the whole directory."""
    for partial_path in path.parent.glob(f"{_get_partial_prefix(path)}*.part"):
        partial_path.unlink(missing_ok=True)


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that is synced and renamed to `path` on success. Failures raise `WriteError`."""
    with name_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = _PartialFile(path)
    try:
        with io.BufferedWriter(partial) as file:
            yield file
            with name_write_errors(path):
                file.flush()
                os.fsync(file.fileno())
                file.close()
                partial.path.replace(path)
    finally:
        partial.path.unlink(missing_ok=True)


def write_file(path: Path, content: bytes | str) -> None:
    """Write all of `content`, or leave `path` as it was."""
    with open_atomic(path) as file:
        file.write(content.encode(errors="surrogateescape") if isinstance(content, str) else content)


def compute_digest(path: Path, algorithm: str = "sha256") -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def locate_file(directory: Path, name: str) -> Path:
    """Return `directory / name` in the letter case that it has on disk, or unchanged if it does not exist."""
    exact_path = directory / name
    if exact_path.exists():
        return exact_path
    for part in Path(name).parts:
        entries = _index_entries(directory, directory.stat().st_mtime_ns) if directory.is_dir() else {}
        matches = entries.get(part.casefold(), [])
        if part not in matches and len(matches) != 1:
            return exact_path
        directory /= part if part in matches else matches[0]
    return directory


@lru_cache(maxsize=256)
def _index_entries(directory: Path, _mtime_ns: int) -> dict[str, list[str]]:
    entries: dict[str, list[str]] = {}
    for entry in directory.iterdir():
        entries.setdefault(entry.name.casefold(), []).append(entry.name)
    return entries
