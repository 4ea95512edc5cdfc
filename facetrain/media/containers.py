"""Opening a file or a stream with FFmpeg, with only the protocols that its kind needs."""

import ssl
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer

from facetrain.core.errors import FacetrainError
from facetrain.media.sources import Stream

OPEN_TIMEOUT, READ_TIMEOUT = 10.0, 5.0  # seconds
ANALYSIS_MICROSECONDS = 1_000_000  # FFmpeg's default delays the first frame of an MPEG-TS stream by 5 s
MIN_PROBE_SCORE = 26  # below it, FFmpeg's choice of a format is a guess
NETWORK_OPTIONS = {
    "http": {"protocol_whitelist": "http,https,tcp,tls,crypto,httpproxy"},
    "rtsp": {"protocol_whitelist": "tcp,tls,udp,rtp", "rtsp_flags": "prefer_tcp"},  # UDP loses packets under load
}


@contextmanager
def translate_errors(source: Path | Stream) -> Iterator[None]:
    """Raise FFmpeg's and the system's errors as `FacetrainError`. They are not chained, as they can hold a full URL."""
    try:
        yield
    except FacetrainError:
        raise
    except (OSError, av.FFmpegError) as error:
        cause = "timed out" if isinstance(error, av.ExitError) else error.strerror
        if isinstance(source, Stream) and source.kind == "camera":
            message = f"cannot read {source}: {cause}; check the index, and that no other program is using it"
        elif isinstance(source, Stream) and source.kind == "stdin":
            message = f"cannot decode stdin: {cause}; most MP4 and MOV files need seeking, so pipe Matroska or MPEG-TS"
        elif isinstance(source, Stream):
            message = (
                f"cannot read {source}: {cause}; check the URL, the credentials, the connection and any certificate"
            )
        elif isinstance(error, OSError):
            message = f"cannot process {source}: {cause}; check the path and the disk"
        else:
            message = f"{source} is damaged, or is not a supported video ({cause})"
        raise FacetrainError(message) from None


@contextmanager
def open_container(source: Path | Stream) -> Iterator[InputContainer]:
    """A file or standard input gets no protocol, so a playlist cannot make FFmpeg read other files or the network."""
    with ExitStack() as stack:
        if isinstance(source, Path) or source.kind == "stdin":
            # Standard input is unbuffered, so that a read returns as soon as any data has arrived.
            file: Any = stack.enter_context(source.open("rb")) if isinstance(source, Path) else _get_raw_stdin()
            container = av.open(file, "r", container_options={"protocol_whitelist": "none"})
        elif source.kind == "camera":
            container = _open_camera(int(source.address))
        else:
            options = NETWORK_OPTIONS[source.kind] | {"analyzeduration": str(ANALYSIS_MICROSECONDS)}
            if source.address.startswith(("https", "rtsps")):
                ca_file = ssl.get_default_verify_paths().cafile
                options |= {"tls_verify": "1"} | ({"ca_file": ca_file} if ca_file else {})
            container = av.open(source.address, "r", container_options=options, timeout=(OPEN_TIMEOUT, READ_TIMEOUT))
        yield stack.enter_context(container)


def find_video_streams(container: InputContainer) -> list[av.VideoStream]:
    return [stream for stream in container.streams.video if not stream.disposition & av.stream.Disposition.attached_pic]


def probe_stream_type(path: Path) -> str | None:
    """`video` or `audio` if FFmpeg recognizes the file as such, else None."""
    with suppress(av.FFmpegError, OSError), open_container(path) as container:
        # Camera raw files pass for TIFF, for MP4 (Canon's CR3) or, by their preview, for Motion JPEG.
        is_camera_raw = container.format.name == "tiff_pipe" or container.metadata.get("major_brand") == "crx "
        if container.probe_score >= MIN_PROBE_SCORE and not is_camera_raw:
            return "video" if find_video_streams(container) else "audio" if container.streams.audio else None
    return None


def _get_raw_stdin() -> Any:
    if sys.stdin is None or sys.stdin.isatty():
        raise FacetrainError("standard input is not redirected; pipe a video to `-`, or name a file")
    return getattr(sys.stdin.buffer, "raw", sys.stdin.buffer)


def _open_camera(index: int) -> InputContainer:
    if sys.platform == "darwin":  # AVFoundation's default of 29.97 frames per second is rejected by most cameras
        return av.open(str(index), "r", "avfoundation", container_options={"framerate": "30"})
    if sys.platform == "win32":
        devices = av.device.enumerate_input_devices("dshow")
        names = [device.name for device in devices if "video" in device.media_types]
        if index not in range(len(names)):
            raise FacetrainError(f"camera {index} does not exist; the camera count is {len(names)}")
        return av.open(f"video={names[index]}", "r", "dshow")
    return av.open(f"/dev/video{index}", "r", "v4l2")
