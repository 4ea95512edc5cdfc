"""Locating the directories of a public data set: under `dataset/`, in the cache, or by downloading them."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

from facetrain.core.download import Remote, download_file, extract_archive, lock_directory
from facetrain.core.errors import FacetrainError
from facetrain.core.file_io import locate_file
from facetrain.datasets.cache import get_cache_directory
from facetrain.datasets.formats.registry import suggest_format

CHECKOUT = Path(__file__).resolve().parents[3]


class ArchiveStore:
    """The parts of one data set. A part is a top-level directory, which comes from one archive.

    Args:
        name: The data set's directory under `dataset/` and in the cache.
        parts: The archive of each part.
        root: The only directory to search, and to download into. None searches `dataset/` and the cache.
        download: Whether a missing part may be downloaded.
        alternative: Ends the error message for a missing part.
    """

    def __init__(
        self, name: str, parts: Mapping[str, Remote], root: str | Path | None, download: bool, alternative: str
    ) -> None:
        self.name, self.parts, self.download, self.alternative = name, parts, download, alternative
        if root is None:
            directories = [Path("dataset", name).absolute(), CHECKOUT / "dataset" / name, get_cache_directory() / name]
        else:
            directories = [Path(root).expanduser().absolute()]
            if not directories[0].is_dir():
                raise FacetrainError(
                    f"{root} is not a directory; check the path, or create it to download {name} there"
                )
        self.search_directories = directories

    def find_path(self, *names: str) -> Path | None:
        """Return the first of these relative paths that exists in a search directory."""
        paths = (locate_file(directory, name) for directory in self.search_directories for name in names)
        return next(filter(Path.exists, paths), None)

    def has_part(self, part: str) -> bool:
        """Whether `part` or its archive exists."""
        return self.find_path(part, self.parts[part].name) is not None

    def ensure_extracted(self, part: str) -> Path:
        """Return the directory of `part`. A missing one is extracted from the user's archive, or downloaded."""
        if path := self.find_path(part):
            return path
        directory, archive = self.search_directories[-1], self.find_path(self.parts[part].name)
        if archive is None:
            self._check_download_allowed(part)
        elif os.access(archive.parent, os.W_OK) and archive.parent.stat().st_mode & 0o222:
            directory = archive.parent
        else:
            directory = (
                get_cache_directory() / "unpacked" / hashlib.sha256(os.fsencode(archive.parent)).hexdigest()[:12]
            )
        with lock_directory(directory):
            if not (directory / part).exists():
                self._install_part(part, archive, directory)
        return directory / part

    def _install_part(self, part: str, archive: Path | None, directory: Path) -> None:
        if archive:
            extract_archive(archive, directory / part)
            return
        try:
            archive = download_file(self.parts[part], directory)
        except FacetrainError as error:
            raise FacetrainError(f"{error}; {self._describe_remedy(part)}") from error
        extract_archive(archive, directory / part)  # on failure the verified archive stays for the next call
        archive.unlink()

    def _check_download_allowed(self, part: str) -> None:
        directory = self.search_directories[-1]
        has_other_files = len(self.search_directories) == 1 and any(
            not entry.name.startswith(".") and entry.name != "download.sh" for entry in directory.iterdir()
        )
        if has_other_files and not any(map(self.has_part, self.parts)):
            raise FacetrainError(
                f"{directory} does not look like {self.name}: it has no {' or '.join(self.parts)}; "
                f"{suggest_format(directory, self.name)}"
            )
        if not self.download:
            raise FacetrainError(f"{self.name} has no {part}, and downloading is off; {self._describe_remedy(part)}")

    def _describe_remedy(self, part: str) -> str:
        return (
            f"put {self.parts[part].name} or the directory {part} in {self.search_directories[0]}, {self.alternative}"
        )
