"""Encoding a modified copy of a video."""

import struct
from contextlib import suppress
from itertools import batched
from typing import Any, BinaryIO

import av

from facetrain.media.containers import translate_errors
from facetrain.media.frame import COLOR_TAGS, Frame
from facetrain.media.video_reader import DecodedAudio, VideoReader

MUXERS = {".mp4": "mp4", ".m4v": "mp4", ".mov": "mov", ".mkv": "matroska"}
X264_OPTIONS = {"preset": "ultrafast", "crf": "20"}
AAC_SAMPLE_RATE, AAC_LAYOUTS = 48000, {1: "mono", 6: "5.1", 8: "7.1"}  # by channel count; otherwise stereo


class VideoWriter:
    """H.264 with the source's timing, rotation, color tags and audio, and no other metadata or track."""

    def __init__(self, file: BinaryIO, suffix: str, reader: VideoReader) -> None:
        self.reader, self.container = reader, av.open(file, "w", MUXERS[suffix.lower()])
        self.stream: Any = None
        self.audio_streams: dict[int, Any] = {}
        self.pending_audio: list[av.Packet | DecodedAudio] = []  # from before the first frame
        self.durations: dict[int, int] = {}
        supported_codecs = self.container.supported_codecs
        reader.decoded_audio_indices.update(
            stream.index for stream in reader.audio_streams if stream.cctx.name not in supported_codecs
        )

    @property
    def losses(self) -> set[str]:
        """What the source has and the copy does not, as phrases for the user; known once a frame is written."""
        return self.reader.losses | ({"audio codec (now AAC)"} if self.reader.decoded_audio_indices else set())

    def write(self, item: Frame | av.Packet | DecodedAudio) -> None:
        with translate_errors(self.reader.source):
            if isinstance(item, Frame):
                self._write_frame(item.stored)
            elif self.stream is None:
                self.pending_audio.append(item)
            elif isinstance(item, DecodedAudio):
                self.container.mux(self.audio_streams[item.stream_index].encode(item.samples))
            elif item.dts is not None and item.stream:
                # A copy, as muxing empties a packet and there may be a second writer.
                copy = av.Packet(bytes(item))
                copy.pts, copy.dts, copy.duration, copy.time_base = item.pts, item.dts, item.duration, item.time_base
                copy.stream, copy.is_keyframe = self.audio_streams[item.stream.index], item.is_keyframe
                if item.has_sidedata("skip_samples"):  # the number of padding samples
                    copy.set_sidedata(item.get_sidedata("skip_samples"))
                self.container.mux(copy)

    def __enter__(self) -> "VideoWriter":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with suppress(av.FFmpegError, OSError) if error_type else translate_errors(self.reader.source), self.container:
            if not error_type and self.stream:
                self._mux_video(self.stream.encode(None))
                for index in self.reader.decoded_audio_indices:
                    self.container.mux(self.audio_streams[index].encode(None))

    def _write_frame(self, frame: av.VideoFrame) -> None:
        if self.stream is None:
            self._add_streams(frame)
        assert frame.pts is not None
        self.durations[frame.pts], frame.pict_type = frame.duration, av.video.frame.PictureType.NONE
        self._mux_video(self.stream.encode(frame))

    def _mux_video(self, packets: list[av.Packet]) -> None:
        for packet in packets:
            packet.duration = self.durations.pop(packet.pts or 0, 0)
            self.container.mux(packet)

    def _add_streams(self, first_frame: av.VideoFrame) -> None:
        self.stream = self.container.add_stream(
            "libx264", self.reader.frame_rate, X264_OPTIONS | _get_hdr_options(self.reader.side_data)
        )
        has_even_size = not (first_frame.width % 2 or first_frame.height % 2)  # 4:2:0 requires it
        codec = self.stream.cctx
        codec.width, codec.height, codec.pix_fmt = (
            first_frame.width,
            first_frame.height,
            first_frame.format.name if has_even_size else "yuv444p",
        )
        self.stream.time_base = codec.time_base = self.reader.time_base
        codec.thread_type = "AUTO"
        for name in COLOR_TAGS:
            setattr(codec, name, getattr(first_frame, name))
        if self.reader.sample_aspect_ratio:
            codec.sample_aspect_ratio = self.reader.sample_aspect_ratio
        if self.reader.display_matrix:
            self.stream.set_display_matrix(self.reader.display_matrix)
        self.audio_streams = {stream.index: self._add_audio_stream(stream) for stream in self.reader.audio_streams}
        for item in self.pending_audio:
            self.write(item)

    def _add_audio_stream(self, source_stream: av.AudioStream) -> av.AudioStream:
        if source_stream.index not in self.reader.decoded_audio_indices:
            return self.container.add_stream_from_template(source_stream, opaque=True)
        layout = AAC_LAYOUTS.get(source_stream.cctx.channels, "stereo")
        return self.container.add_stream("aac", AAC_SAMPLE_RATE, layout=layout)


def _get_hdr_options(side_data: dict[str, bytes]) -> dict[str, str]:
    """x264's options for HDR10's static metadata, from FFmpeg's structures of it."""
    parameters = []
    if content := side_data.get("MASTERING_DISPLAY_METADATA"):
        *rationals, has_primaries, has_luminance = struct.unpack_from("22i", content)
        if has_primaries and has_luminance:
            values = [numerator / (denominator or 1) for numerator, denominator in batched(rationals, 2)]
            red, green, blue, white = (f"({x * 50000:.0f},{y * 50000:.0f})" for x, y in batched(values[:8], 2))
            luminance = f"({values[9] * 10000:.0f},{values[8] * 10000:.0f})"
            parameters.append(f"mastering-display=G{green}B{blue}R{red}WP{white}L{luminance}")
    if content := side_data.get("CONTENT_LIGHT_LEVEL"):
        parameters.append("cll={},{}".format(*struct.unpack_from("2I", content)))
    return {"x264-params": ":".join(parameters)} if parameters else {}
