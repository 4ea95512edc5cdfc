"""Listing the files under a directory."""

import os
from collections.abc import Iterator
from pathlib import Path

from facetrain.core.errors import FacetrainError

IGNORED_NAMES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "Thumbs.db"}  # metadata of archivers, file servers and Windows


def walk_directory(root: Path, include_hidden: bool = False) -> Iterator[str]:
    """Yield the POSIX path of each file relative to `root`, in sorted order.

    Symbolic links to directories are followed, unless they form a cycle.
    """

    def list_files(directory: str, prefix: str, ancestors: frozenset[str]) -> Iterator[str]:
        try:
            with os.scandir(directory) as scan:
                is_directory = {entry.name: entry.is_dir() for entry in scan}
        except OSError as error:
            raise FacetrainError(
                f"cannot list {directory}: {error.strerror}; check the path and its permissions"
            ) from error
        for name in sorted(is_directory):
            if not include_hidden and (name[0] == "." or name in IGNORED_NAMES):
                continue
            if not is_directory[name]:
                yield prefix + name
            elif (real_path := os.path.realpath(f"{directory}/{name}")) not in ancestors:
                yield from list_files(f"{directory}/{name}", f"{prefix}{name}/", ancestors | {real_path})

    return list_files(str(root), "", frozenset({os.path.realpath(root)}))


def get_suffix(name: str) -> str:
    """Return the lowercase suffix of `name` with its dot, or an empty string."""
    return name[name.rfind(".") :].lower() if "." in name else ""
