"""Measure the latency and the memory of `facetrain detect --track` on a live source at 30 frames per second.

    python scripts/measure_live.py WIDER_DIR [--minutes 10] [--height 720] [ARGUMENTS OF detect]

A loopback HTTP server sends H.264 in MPEG-TS in real time. A frame's latency runs from the moment at which it is sent
until its line can be read from `detections.jsonl`. The first three seconds, in which FFmpeg probes the stream, are
excluded. Memory is the resident set size of the process.
"""

import argparse
import json
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from threading import Thread

import av
import numpy as np
import psutil
from synthetic_video import FRAME_RATE, Scene, read_face_sprites, write_video

FACE_COUNT, CLIP_FRAMES, WARM_UP_FRAMES = 5, 150, 3 * FRAME_RATE


def serve_clip(listener: socket.socket, clip_path: Path, send_times: list[float]) -> None:
    """Loop the clip to the first client, and append the time at which each frame is sent to `send_times`."""
    connection, _ = listener.accept()
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.recv(4096)
    connection.sendall(b"HTTP/1.0 200 OK\r\nContent-Type: video/mp2t\r\n\r\n")
    options = {"flush_packets": "1", "omit_video_pes_length": "0"}
    with (
        suppress(OSError, av.FFmpegError),
        connection,
        connection.makefile("wb", 0) as file,
        av.open(clip_path) as clip,
        av.open(file, "w", "mpegts", container_options=options) as output,
    ):
        stream, start_time = output.add_stream_from_template(clip.streams.video[0]), time.monotonic()
        packets = [packet for packet in clip.demux() if packet.size]
        for index in count():
            packet = av.Packet(bytes(source := packets[index % len(packets)]))
            packet.stream, packet.time_base, packet.is_keyframe = stream, source.time_base, source.is_keyframe
            packet.pts = packet.dts = round(index / source.time_base / FRAME_RATE)
            time.sleep(max(0, start_time + index / FRAME_RATE - time.monotonic()))
            send_times.append(time.monotonic())
            output.mux(packet)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wider", type=Path)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--height", type=int, default=720, help="of a 16:9 frame")
    args, detect_arguments = parser.parse_known_args()

    scene = Scene(read_face_sprites(args.wider, FACE_COUNT), args.height * 16 // 9, args.height, seed=0)
    send_times, latencies, memory_sizes = list[float](), list[float](), list[float]()
    with tempfile.TemporaryDirectory() as directory, socket.create_server(("127.0.0.1", 0)) as listener:
        clip_path, records_path = Path(directory, "clip.ts"), Path(directory, "detections.jsonl")
        write_video(clip_path, map(scene.render_frame, range(CLIP_FRAMES)), tune="zerolatency")
        Thread(target=serve_clip, args=(listener, clip_path, send_times), daemon=True).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/live"
        command = [
            sys.executable,
            "-m",
            "facetrain",
            "detect",
            url,
            "--track",
            "--output",
            directory,
            *detect_arguments,
        ]
        with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
            while not records_path.exists() and process.poll() is None:
                time.sleep(0.01)
            with records_path.open("rb") as file:
                line, frame_index = b"", 0
                while frame_index < args.minutes * 60 * FRAME_RATE and process.poll() is None:
                    if not (line := line + file.readline()).endswith(b"\n"):
                        time.sleep(0.002)
                        continue
                    frame_index, line = json.loads(line)["frame"], b""
                    if frame_index >= WARM_UP_FRAMES:
                        latencies.append(1000 * (time.monotonic() - send_times[frame_index]))
                        memory_sizes.append(process.memory_info().rss / 1e6)
            process.send_signal(signal.SIGINT)
    print(f"Processed {len(latencies)} of {frame_index + 1 - WARM_UP_FRAMES} frames")
    print(
        "Latency in ms: median {:.0f}, 99th percentile {:.0f}, maximum {:.0f}".format(
            *np.percentile(latencies, [50, 99, 100])
        )
    )
    print("Peak MB in each tenth of the run:", *(f"{part.max():.0f}" for part in np.array_split(memory_sizes, 10)))


if __name__ == "__main__":
    main()
