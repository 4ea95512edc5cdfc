"""Adds the repository's `facetrain` package to the build. A static `force-include` cannot exclude files."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# Checkpoints need torch. `require_full_install` detects this package by the absence of `facetrain.configs`.
# The editions are slower and less accurate than kestrel, and would take the environment over 500 MB.
EDITION_PATTERNS = ("weights/blazeface*/*", "weights/faceboxes*/*")
EXCLUDED_PATTERNS = ("*.ckpt", "facetrain/configs.py", *EDITION_PATTERNS, "__pycache__/*", ".*")


class SharedSourcesHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        project_directory = Path(self.root)
        is_source_archive = (project_directory / "PKG-INFO").is_file()
        source_directory = project_directory if is_source_archive else project_directory.parents[1]
        for path in (source_directory / "facetrain").rglob("*"):
            if path.is_file() and not any(map(path.match, EXCLUDED_PATTERNS)):
                build_data["force_include"][str(path)] = path.relative_to(source_directory).as_posix()
        if not is_source_archive:
            build_data["force_include"][str(source_directory / "LICENSE")] = "facetrain/LICENSE"
