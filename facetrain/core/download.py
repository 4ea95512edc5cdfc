"""Resumable, checksummed downloads, and archive extraction. A file gets its final name only when it is complete."""

import gzip
import logging
import os
import shutil
import tarfile
import tempfile
import time
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from facetrain.core.errors import FacetrainError, get_first_line
from facetrain.core.file_io import compute_digest, name_write_errors

log = logging.getLogger(__name__)

TIMEOUT = 20  # seconds without data after which a request fails
RETRY_DELAYS = (1, 2, 4, 8, 16)  # seconds
TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)


@dataclass(frozen=True)
class Remote:
    """A file that can be downloaded.

    Attributes:
        name: The file's name.
        urls: Tried in order. If `FACETRAIN_MIRROR` is set, only that URL followed by `name` is tried.
        checksums: Any one of these, written as "algorithm:hex", must match.
    """

    name: str
    urls: tuple[str, ...]
    checksums: tuple[str, ...] = ()


class _SourceError(Exception):
    """A URL did not give the file. `is_transient` says whether another request may succeed."""

    def __init__(self, message: str, is_transient: bool) -> None:
        super().__init__(message)
        self.is_transient = is_transient


def download_file(remote: Remote, directory: Path) -> Path:
    """Fetch a file into `directory`; the error message has the failure of each URL.

    Received bytes stay in `.NAME.download`, from which a retry, the next URL or a later call resumes. The caller
    must hold `lock_directory(directory)`.
    """
    path, partial_path = directory / remote.name, directory / f".{remote.name}.download"
    mirror, failures = os.environ.get("FACETRAIN_MIRROR"), []
    for url in [f"{mirror.rstrip('/')}/{remote.name}"] if mirror else remote.urls:
        try:
            with name_write_errors(path):
                _fetch_verified(url, partial_path, remote.checksums)
                return partial_path.replace(path)
        except _SourceError as error:
            failures.append(f"{url}: {error}")
    remedy = "; repeat the command to resume" if _get_size(partial_path) else ""
    raise FacetrainError(f"cannot download {remote.name} ({'; '.join(failures)}){remedy}")


def lock_directory(directory: Path) -> AbstractContextManager[object]:
    """Create `directory`, and return a lock that serializes the processes that download or extract_archive into it."""
    from filelock import FileLock

    directory.mkdir(parents=True, exist_ok=True)
    return FileLock(directory / ".lock")


def _fetch_verified(url: str, partial_path: Path, checksums: tuple[str, ...]) -> None:
    """Complete `partial_path` and verify it. Bytes from an earlier source may differ, so a mismatch restarts once."""
    for _ in range(2 if _get_size(partial_path) else 1):
        _fetch_with_retries(url, partial_path)
        expected_digests = [checksum.split(":") for checksum in checksums]
        if not checksums or any(
            compute_digest(partial_path, algorithm) == value for algorithm, value in expected_digests
        ):
            return
        partial_path.unlink()
    raise _SourceError("wrong checksum", is_transient=False)


def _fetch_with_retries(url: str, partial_path: Path) -> None:
    """Retry after each of `RETRY_DELAYS`. An attempt that extends the file resets the count."""
    retry_count, max_size = 0, _get_size(partial_path)
    has_progressed = False
    while True:
        try:
            return _fetch_remainder(url, partial_path)
        except _SourceError as error:
            if (size := _get_size(partial_path)) > max_size:
                retry_count, max_size, has_progressed = 0, size, True
            # A host that is unreachable from the start is not retried, so that an offline run does not wait.
            if not (error.is_transient or has_progressed) or retry_count == len(RETRY_DELAYS):
                raise
            log.warning("%s: %s; retrying in %g s", url, error, RETRY_DELAYS[retry_count])
        time.sleep(RETRY_DELAYS[retry_count])
        retry_count += 1


def _fetch_remainder(url: str, partial_path: Path) -> None:
    for offset, chunk in _request_chunks(url, _get_size(partial_path)):
        with partial_path.open("ab" if offset else "wb") as file:
            file.write(chunk)
    with partial_path.open("ab") as file:
        os.fsync(file.fileno())


def _request_chunks(url: str, offset: int) -> Iterator[tuple[int, bytes]]:
    """Yield `(offset, chunk)` from `offset` on, or from 0 if the server ignores the `Range` header."""
    from http.client import HTTPException  # slow to import, and most commands download nothing
    from urllib.error import HTTPError, URLError
    from urllib.request import Request, urlopen

    from tqdm import tqdm

    try:
        with urlopen(
            Request(url, headers={"Range": f"bytes={offset}-"} if offset else {}), timeout=TIMEOUT
        ) as response:
            offset = offset if response.status == HTTPStatus.PARTIAL_CONTENT else 0
            size = offset + int(response.headers.get("Content-Length", 0))
            with tqdm(desc=url.rpartition("/")[2], initial=offset, total=size, unit="B", unit_scale=True) as bar:
                while chunk := response.read1(1 << 20):
                    yield offset, chunk
                    offset += len(chunk)
                    bar.update(len(chunk))
        if offset < size:
            raise ConnectionError("the transfer was interrupted")
    except HTTPError as error:
        error.close()
        if not (offset and error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE):  # no bytes remain
            raise _SourceError(get_first_line(error), error.code in TRANSIENT_STATUSES) from error
    except (OSError, HTTPException, ValueError) as error:
        raise _SourceError(get_first_line(error), not isinstance(error, URLError | ValueError)) from error


def _get_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def extract_archive(archive: Path, target: Path) -> None:
    """Extract a zip or tar file as the directory `target`. A top-level directory of that name in it is not nested."""
    target.parent.mkdir(parents=True, exist_ok=True)
    for stale_directory in target.parent.glob(f".{target.name}.*.part"):
        shutil.rmtree(stale_directory)
    with (
        name_write_errors(target),
        tempfile.TemporaryDirectory(".part", f".{target.name}.", target.parent) as staging_directory,
    ):
        content_directory = Path(staging_directory) / "content_directory"
        try:
            if archive.suffix.lower() == ".zip":
                with zipfile.ZipFile(archive) as zip_file:
                    zip_file.extractall(content_directory)
            else:
                with tarfile.open(archive) as tar_file:
                    tar_file.extractall(content_directory, filter="data")
        except (zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise FacetrainError(
                f"{archive} is damaged ({get_first_line(error)}); delete it or fetch it again"
            ) from error
        (content_directory / target.name if (content_directory / target.name).is_dir() else content_directory).rename(
            target
        )
