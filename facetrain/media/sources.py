"""Parsing a source: a path, a camera index, a URL, or `-` for standard input."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from facetrain.core.errors import FacetrainError

Source = str | int | os.PathLike[str]

URL_PATTERN = re.compile(r"([a-z][a-z0-9+.-]+)://(.*)", re.IGNORECASE | re.DOTALL)
URL_SCHEMES = ("rtsp", "rtsps", "http", "https")
# Cameras also take credentials in the query, or as `key=value` in the path.
URL_PARAMETERS = re.compile(r"([?#=;]).*", re.DOTALL)
MAX_NAME_LENGTH = 100


@dataclass(frozen=True)
class Stream:
    """A video source that is not a file. `str` and `repr` omit credentials.

    Attributes:
        label: What logs and records call it.
        address: The camera index or the full URL, which only FFmpeg may see.
    """

    kind: Literal["camera", "rtsp", "http", "stdin"]
    label: str
    address: str = field(default="", repr=False)

    def __str__(self) -> str:
        return self.label

    @property
    def file_stem(self) -> str:
        return re.sub(r"[^\w.-]+", "_", self.label.rpartition("://")[2]).strip("_.")[:MAX_NAME_LENGTH] or "stream"


def parse_source(source: Source) -> Path | Stream:
    """A string of digits is a camera index, unless a file or directory has that name."""
    if isinstance(source, int) or (isinstance(source, str) and source.isdecimal() and not os.path.lexists(source)):
        return Stream("camera", f"camera {int(source)}", str(int(source)))
    if source == "-":
        return Stream("stdin", "stdin")
    if not (isinstance(source, str) and (match := URL_PATTERN.fullmatch(source))):
        return Path(source).expanduser()
    scheme, location = match[1].lower(), match[2]
    label = f"{scheme}://{_redact_location(location)}"
    if scheme not in URL_SCHEMES:
        raise FacetrainError(f"{label} has an unsupported scheme; use one of {', '.join(URL_SCHEMES)}")
    return Stream("rtsp" if scheme.startswith("rtsp") else "http", label, f"{scheme}://{location}")


def _redact_location(location: str) -> str:
    user_info, _, remainder = location.rpartition("@")
    if re.search(r"[/?#]", user_info):  # the "@" follows either an unescaped password or the start of the path
        return "***"
    return URL_PARAMETERS.sub(r"\1***", remainder)
