"""Ultralytics' `data.yaml`: finding it, and resolving its `train`, `val` and `test` entries under the root."""

import os
import posixpath
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from facetrain.core.errors import FacetrainError
from facetrain.core.parsing import read_yaml
from facetrain.datasets.file_index import SPLIT_WORDS, FileIndex, normalize_name
from facetrain.datasets.formats.splits import SplitDefinition, read_list_file


class _Entry(NamedTuple):
    split: str
    text: str  # as written
    location: Path  # joined to `path:` and to the directory of the YAML file
    target: str | None  # the image directory or list file, relative to the root


def find_configs(file_index: FileIndex) -> dict[str, dict[str, Any]]:
    """Return the content of each data set YAML by its path: those nearest to the root, and one per directory."""
    configs = {}
    for name in file_index.list_by_suffix(".yaml", ".yml"):
        content = read_yaml(file_index.root / name)
        if isinstance(content, dict) and {"names", "nc", "kpt_shape"} & content.keys():
            configs[name] = content
    names = [name for name in configs if any(_iterate_entries(configs[name]))] or list(configs)
    min_depth, by_directory = min((name.count("/") for name in names), default=0), dict[str, str]()
    for name in sorted(names, key=lambda name: PurePosixPath(name).stem.lower() != "data"):
        if name.count("/") == min_depth:
            by_directory.setdefault(posixpath.dirname(name), name)
    return {name: configs[name] for name in by_directory.values()}


def read_config_splits(
    file_index: FileIndex, configs: dict[str, dict[str, Any]], labeled_images: Collection[str]
) -> tuple[list[SplitDefinition], list[str]]:
    """Return the splits that `configs` define, and a note for each missing `train` or `val` entry.

    A missing entry is an error if it exists outside the root, or if some of `labeled_images` are in no split.
    Otherwise it is an empty split, which Roboflow lists all the same.
    """
    definitions, missing = [], []
    for name, config in configs.items():
        for split, entry, location, target in _resolve_entries(file_index, name, config):
            definition = None if target is None else _read_entry(file_index, name, split, target)
            if definition and definition.images:
                definitions.append(definition)
            elif split != "test":
                message = (
                    f"{file_index.root / name}: the {split} entry {entry!r} matches no image under {file_index.root}"
                )
                if os.access(location, os.F_OK) and not location.is_relative_to(file_index.root):
                    raise FacetrainError(f"{message}; give a root that contains both {name} and {location}")
                missing.append(message)
    if missing and not {image for definition in definitions for image in definition.images} >= set(labeled_images):
        raise FacetrainError(f"{missing[0]}; correct the entry")
    return definitions, [f"{message}." for message in missing]


def _iterate_entries(config: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield `(split, path)`. A split's value is one path or a list of paths."""
    for key, value in config.items():
        if split := SPLIT_WORDS.get(str(key).lower()):
            for entry in value if isinstance(value, list) else [value]:
                if isinstance(entry, str | int) and (path := str(entry).strip()):
                    yield split, path.replace("\\", "/")


def _resolve_entries(file_index: FileIndex, config_name: str, config: dict[str, Any]) -> Iterator[_Entry]:
    base, entries = str(config.get("path") or "").strip().replace("\\", "/"), []
    for split, text in _iterate_entries(config):
        location = Path(os.path.normpath((file_index.root / config_name).parent / base / text))
        entries.append(_Entry(split, text, location, _find_target(file_index, config_name, base, text, location)))
    for entry in entries:
        # A match by trailing parts is wrong if it adds an overlap, as `../test/images` -> `images` with `images/train`.
        is_mismatch = (
            entry.target is not None
            and entry.location != file_index.root / entry.target
            and any(
                PurePosixPath(other.target).is_relative_to(entry.target)
                and not other.location.is_relative_to(entry.location)
                for other in entries
                if other.target is not None
            )
        )
        yield entry._replace(target=None) if is_mismatch else entry


def _find_target(file_index: FileIndex, config_name: str, base: str, entry: str, location: Path) -> str | None:
    """Return the image directory or list file that `entry` denotes, relative to the root.

    That is `location` if it is under the root. Otherwise `path:` or the entry is from another machine or working
    directory, and the longest trailing part that exists is used, which also drops the `../` that Roboflow prepends.
    """
    targets = {
        normalize_name(name): name for name in (*file_index.image_directories, *file_index.list_by_suffix(".txt"))
    }
    config_directory, entry_parts = posixpath.dirname(config_name), _split_path(entry)
    parts = entry_parts if posixpath.isabs(entry) else [*_split_path(base), *entry_parts]
    candidates = [location.relative_to(file_index.root).as_posix()] if location.is_relative_to(file_index.root) else []
    may_be_root = not entry_parts or entry_parts[-1] == (file_index.root / config_directory).name
    for start in range(len(parts) + may_be_root):
        candidates += [posixpath.join(directory, *parts[start:]) for directory in (config_directory, "")]
    for candidate in candidates:
        if (key := normalize_name(posixpath.normpath(candidate))) in targets:
            return targets[key]
    nested = [name for key, name in targets.items() if key.endswith(normalize_name("/" + "/".join(entry_parts)))]
    return nested[0] if len(nested) == 1 else None


def _split_path(path: str) -> list[str]:
    return [part for part in posixpath.normpath(path).split("/") if part not in ("", ".", "..")]


def _read_entry(file_index: FileIndex, config_name: str, split: str, target: str) -> SplitDefinition:
    if target not in file_index.image_directories:
        return read_list_file(file_index, target, split)
    prefix = "" if target == "." else f"{target}/"
    return SplitDefinition(config_name, split, [image for image in file_index.images if image.startswith(prefix)])
