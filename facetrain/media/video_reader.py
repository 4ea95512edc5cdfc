"""Decoding the frames and the audio of a video file or stream."""

from collections.abc import Iterator
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np

from facetrain.core.errors import FacetrainError
from facetrain.core.image_formats import MAX_PIXELS, UnsupportedFormatError
from facetrain.core.image_reader import ImageFrame
from facetrain.media.containers import find_video_streams, open_container, translate_errors
from facetrain.media.frame import Frame, convert_from_rgb, reformat_frame
from facetrain.media.sources import Stream
from facetrain.media.video_truncation import TruncationCheck

ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own decoders ignore WebM's alpha plane
DYNAMIC_HDR_SIDE_DATA = ("DOVI_METADATA", "DYNAMIC_HDR_PLUS", "DYNAMIC_HDR_VIVID")


class DecodedAudio(NamedTuple):
    stream_index: int
    samples: av.AudioFrame


class VideoReader:
    """Yields a source's frames and audio in the order in which they are stored. The caller must `close` it.

    Args:
        live: Overrides `is_live` for a stream.
        mute: Skip the audio.

    Attributes:
        is_live: The source produces frames in real time, whether or not they are consumed. Its audio is skipped.
        decoded_audio_indices: The audio streams to yield as samples. The others are yielded as packets.
        losses: What the source has and the frames do not, as phrases for the user; known once a frame is decoded.
        display_matrix: FFmpeg's display matrix, and `side_data`, the first frame's by type; known from then too.
        size: The stored width and height that all frames are scaled to; by default those of the first.
    """

    def __init__(self, source: Path | Stream, live: bool | None = None, mute: bool = False) -> None:
        self.source = source
        with ExitStack() as stack, translate_errors(source):
            self.container = container = stack.enter_context(open_container(source))
            if not (streams := find_video_streams(container)):
                raise FacetrainError(f"{source} has no video stream; remove it from the inputs")
            if not (codec := streams[0].cctx):
                raise UnsupportedFormatError(source, "no decoder handles its codec")
            if codec.width * codec.height > MAX_PIXELS:
                raise FacetrainError(f"{source} is over the limit of {MAX_PIXELS / 1e6:.0f} megapixels; scale it down")
            self._resources = stack.pop_all()
        self.is_live = isinstance(source, Stream) and (self._is_unbounded(source) if live is None else live)
        self.stream, self.sample_aspect_ratio = streams[0], streams[0].sample_aspect_ratio
        decodable_audio = [stream for stream in container.streams.audio if stream.cctx]
        self.audio_streams = [] if mute or self.is_live else decodable_audio
        has_alpha_plane = any(key.lower() == "alpha_mode" for key in self.stream.metadata)
        alpha_decoder = ALPHA_DECODERS.get(codec.name) if has_alpha_plane else None
        self.decoder: Any = av.CodecContext.create(alpha_decoder, "r") if alpha_decoder else codec
        self.decoder.thread_type = "SLICE" if self.is_live else "AUTO"  # each frame thread adds a frame of latency
        # Top, bottom, left and right borders that the container tells a player to hide.
        self.borders = np.frombuffer(codec.coded_side_data.get("frame_cropping", bytes(16)), "<u4").tolist()
        self.frame_rate = _convert_to_fraction(self.stream.guessed_rate or Fraction(25))
        self.time_base = _convert_to_fraction(self.stream.time_base or 1 / self.frame_rate)
        self.display_matrix: list[int] | None = None
        self.side_data: dict[str, bytes] = {}
        self.size: tuple[int, int] | None = None
        self.decoded_audio_indices, self.losses = set[int](), set[str]()
        if streams[1:] or container.streams.subtitles or len(decodable_audio) < len(container.streams.audio):
            self.losses.add("subtitles or additional tracks")
        if self.is_live and decodable_audio and not mute:
            self.losses.add("audio of a live source")

    def __iter__(self) -> Iterator[Frame | av.Packet | DecodedAudio]:
        period, last_pts = max(1, round(1 / (self.frame_rate * self.time_base))), None
        check = TruncationCheck(self.source, self.container, self.stream, self.frame_rate)
        with translate_errors(self.source):
            for packet in self.container.demux():
                check.add_packet(packet)
                if packet.stream is self.stream:
                    for frame in self._decode_packet(packet):
                        if frame.pts is None or (last_pts is not None and frame.pts <= last_pts):  # as in AVI
                            frame.pts = 0 if last_pts is None else last_pts + period
                        last_pts, frame.time_base, frame.duration = frame.pts, self.time_base, frame.duration or period
                        check.add_frame(frame)
                        yield self._normalize_frame(frame, check.frame_count - 1)
                elif packet.stream in self.audio_streams:
                    yield from self._read_audio(packet)
            if not self.is_live:
                check.raise_if_truncated()

    def close(self) -> None:
        self._resources.close()

    def detach(self) -> ExitStack:
        """Transfer the duty to close the source. Closing it while another thread reads would crash the process."""
        return self._resources.pop_all()

    def _is_unbounded(self, stream: Stream) -> bool:
        """A pipe blocks its writer and an HLS demuxer skips expired segments, so neither needs frames dropped."""
        if stream.kind == "stdin" or self.container.format.name == "hls":
            return False
        return stream.kind == "camera" or not (self.container.duration or self.container.size)

    def _decode_packet(self, packet: av.Packet) -> list[av.VideoFrame]:
        try:
            return self.decoder.decode(packet)
        except av.InvalidDataError:
            if self.is_live:  # joined between two keyframes, or a packet was lost; the next keyframe recovers
                return []
            raise

    def _read_audio(self, packet: Any) -> list[av.Packet | DecodedAudio]:
        if (index := packet.stream.index) in self.decoded_audio_indices:
            return [DecodedAudio(index, samples) for samples in packet.decode()]
        return [packet] if packet.size else []

    def _inspect_first_frame(self, frame: av.VideoFrame) -> None:
        self.side_data = {kind.name: bytes(content) for kind, content in frame.side_data.items()}
        self.display_matrix = np.frombuffer(self.side_data.get("DISPLAYMATRIX", b""), np.int32).tolist()
        conditions = {
            "bit depth above 8": any(component.bits > 8 for component in frame.format.components),
            "transparency": any(component.is_alpha for component in frame.format.components),
            "dynamic HDR metadata": any(name in self.side_data for name in DYNAMIC_HDR_SIDE_DATA),
            "ICC profile": "ICC_PROFILE" in self.side_data,
        }
        self.losses.update(loss for loss, applies in conditions.items() if applies)

    def _normalize_frame(self, frame: av.VideoFrame, index: int) -> Frame:
        if any(self.borders):
            frame.crop_top, frame.crop_bottom, frame.crop_left, frame.crop_right = self.borders
            frame.apply_cropping(unaligned=True)
        if self.display_matrix is None:
            self._inspect_first_frame(frame)
        width, height = self.size = self.size or (frame.width, frame.height)
        a, b, _, c, d, *_ = self.display_matrix or (1, 0, 0, 0, 1)
        is_mirrored = a * d < b * c
        turn_count = round(np.arctan2(-b, -a if is_mirrored else a) / (np.pi / 2)) % 4
        if "transparency" in self.losses or frame.format.is_rgb or frame.format.has_palette:
            rgba = reformat_frame(frame, "rgba", width=width, height=height).to_ndarray()
            frame = convert_from_rgb(ImageFrame.from_array(rgba).flatten(), frame, "yuv420p")
        elif frame.format.name not in ("yuv420p", "yuvj420p") or (frame.width, frame.height) != self.size:
            frame = reformat_frame(frame, "yuv420p", width=width, height=height)
        return Frame(frame, index, turn_count, is_mirrored)


def _convert_to_fraction(ratio: Any) -> Fraction:
    return Fraction(ratio.numerator, ratio.denominator)
