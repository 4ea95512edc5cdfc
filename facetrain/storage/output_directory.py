"""Writing a command's results without destroying a user's file or an earlier result."""

import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from itertools import count
from pathlib import Path

from facetrain.core.errors import FacetrainError
from facetrain.core.file_io import WriteError, compute_digest, name_write_errors, read_lines, write_file

ARCHIVE_DIRECTORY = "previous"

Digests = dict[str, str]  # SHA-256 by POSIX path relative to the output directory


def create_archive_directory(directory: Path) -> Path:
    """Create and return a new `directory/previous/TIMESTAMP`."""
    timestamp = f"{datetime.now():%Y%m%d-%H%M%S}"
    for attempt in count(1):
        path = directory / ARCHIVE_DIRECTORY / (timestamp if attempt == 1 else f"{timestamp}-{attempt}")
        if not os.path.lexists(path):
            break
    with name_write_errors(path):
        path.mkdir(parents=True)
    return path


class OutputDirectory:
    """The files that one command writes into `path`. Users and other commands may have files there too.

    A hidden manifest, in the format of `sha256sum`, lists the files that the command wrote. Any other file, and one
    that was edited since, is never changed. Earlier results that the new ones do not reproduce are archived.

    Args:
        command: The name of the command, for the manifest and for messages.
        file_names: Files that it is going to write. They are checked now, before any work is done. The first marks
            the results as complete, so it is removed first and written last.

    Attributes:
        archive_path: The directory that received the earlier results, if any.
    """

    def __init__(self, path: Path, command: str, file_names: Sequence[str]) -> None:
        self.path, self.command, self.marker_name = path, command, file_names[0]
        self.archive_path: Path | None = None
        self._manifest_path = path / f".facetrain-{command}.sha256"
        self._staging_path = path / f".facetrain-{command}.part"
        if path.exists() and not path.is_dir():
            raise FacetrainError(f"{path} is not a directory; choose another output directory")
        self._check_conflicts(file_names, self._find_owned_files())

    @contextmanager
    def stage_files(self, keep_earlier: bool = False) -> Iterator[Path]:
        """Yield an empty directory whose files replace the command's earlier results if the block succeeds.

        Args:
            keep_earlier: Leave the earlier files that no new file replaces, because they are this job's input.
        """
        from filelock import FileLock

        lock_path, new_path = self._manifest_path.with_suffix(".lock"), self._staging_path / "new"
        with name_write_errors(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(lock_path).acquire()
        with lock:
            shutil.rmtree(self._staging_path, ignore_errors=True)  # left by a killed process
            try:
                with name_write_errors(new_path):
                    new_path.mkdir(parents=True)
                yield new_path
                self._commit_files(new_path, keep_earlier)
            except WriteError as error:
                if not error.path.is_relative_to(new_path):
                    raise
                raise WriteError(self.path / error.path.relative_to(new_path), error.cause) from error
            finally:
                shutil.rmtree(self._staging_path, ignore_errors=True)

    def describe_archive(self) -> str:
        """A sentence to append to the command's last line; empty if nothing was archived."""
        return f"; the earlier results are in {self.archive_path}" if self.archive_path else ""

    def _commit_files(self, new_path: Path, keep_earlier: bool) -> None:
        """Every step that needs disk space precedes the first deletion."""
        paths = (path for path in new_path.rglob("*") if path.is_file())
        new_files = {path.relative_to(new_path).as_posix(): compute_digest(path) for path in paths}
        old_files = self._find_owned_files()
        self._check_conflicts(new_files, old_files)
        kept_files = {name: value for name, value in old_files.items() if keep_earlier and name not in new_files}
        if not old_files.items() <= (kept_files | new_files).items():
            self._archive_files(old_files)
        for parent in {(self.path / name).parent for name in new_files}:
            with name_write_errors(parent):
                parent.mkdir(parents=True, exist_ok=True)

        self._write_manifest(old_files, new_files)  # after a kill, the files of both jobs are recognized
        stale_names = old_files.keys() - kept_files.keys()
        for name in sorted(stale_names, key=lambda name: name != self.marker_name):
            (self.path / name).unlink()
        for name in sorted(new_files, key=lambda name: name == self.marker_name):
            with name_write_errors(self.path / name):
                (new_path / name).replace(self.path / name)
        parents = {self.path / parent for name in stale_names for parent in Path(name).parents[:-1]}
        for parent in sorted(parents, reverse=True):
            if not any(parent.iterdir()):
                parent.rmdir()
        self._write_manifest(kept_files, new_files)

    def _archive_files(self, names: Iterable[str]) -> None:
        copy_path = self._staging_path / "old"
        for name in names:
            with name_write_errors(self.path / ARCHIVE_DIRECTORY / name):
                (copy_path / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(self.path / name, copy_path / name)
        self.archive_path = create_archive_directory(self.path)
        self.archive_path.rmdir()  # Windows cannot rename onto an empty directory
        copy_path.rename(self.archive_path)

    def _write_manifest(self, *file_sets: Digests) -> None:
        path = self._staging_path / self._manifest_path.name
        write_file(path, "".join(f"{value}  {name}\n" for files in file_sets for name, value in sorted(files.items())))
        path.replace(self._manifest_path)

    def _find_owned_files(self) -> Digests:
        """The files of the manifest that still have the content that the command gave them."""
        lines = read_lines(self._manifest_path) if self._manifest_path.exists() else []
        entries = ((self.path / name, name, value) for value, _, name in (line.partition("  ") for _, line in lines))
        return {name: value for path, name, value in entries if path.is_file() and compute_digest(path) == value}

    def _check_conflicts(self, names: Iterable[str], owned_files: Digests) -> None:
        for name in names:
            if name not in owned_files and os.path.lexists(self.path / name):
                raise FacetrainError(
                    f"{self.path / name} would be replaced, and it is edited or not among the recorded results of "
                    f"`facetrain {self.command}`; move it, or choose another output directory"
                )
