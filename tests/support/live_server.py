"""A loopback IP camera: H.264 over RTSP, or Motion JPEG over HTTP, behind a password."""

import base64
import socketserver
import struct
import threading
import time
from contextlib import contextmanager, suppress
from functools import cache

import av
import numpy as np
from support.media import SMALL_PORTRAIT

from facetrain.core.image_io import encode_image

PASSWORD = "hunter2"
FRAME_RATE, FRAME_COUNT, SEND_INTERVAL = 10, 24, 0.02  # frames are sent faster than their timestamps advance
SDP = "v=0\r\no=- 0 0 IN IP4 127.0.0.1\r\ns=test\r\nt=0 0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\n"


def render_numbered_frame(number):
    """A face, above a bar whose gray level encodes `number`."""
    return np.vstack([np.array(SMALL_PORTRAIT)[:128], np.full((16, 128, 3), 10 * number, np.uint8)])


def read_frame_number(image):
    return round(image[-8:].mean() / 10)


@cache
def encode_h264_frames():
    encoder = av.CodecContext.create("libx264", "w")
    encoder.width, encoder.height, encoder.pix_fmt, encoder.framerate = 128, 144, "yuv420p", FRAME_RATE
    encoder.options = {"preset": "ultrafast", "tune": "zerolatency", "qp": "15"}
    frames = (av.VideoFrame.from_ndarray(render_numbered_frame(number), "rgb24") for number in range(FRAME_COUNT))
    return [bytes(packet) for frame in frames for packet in encoder.encode(frame)]


class CameraHandler(socketserver.StreamRequestHandler):
    def handle(self):
        with suppress(ConnectionError):
            while request_line := self.rfile.readline().decode():
                lines = iter(lambda: self.rfile.readline().decode().strip(), "")
                headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}
                if not self.respond(request_line.split()[0], headers):
                    return

    def respond(self, method, headers):
        """Return whether the connection stays open."""
        status, fields, body = "200 OK", "", ""
        if headers.get("authorization") != f"Basic {base64.b64encode(f'admin:{PASSWORD}'.encode()).decode()}":
            status, fields = "401 Unauthorized", 'WWW-Authenticate: Basic realm="camera"\r\n'
        elif not self.server.endings:
            status = "503 Service Unavailable"
        elif method == "DESCRIBE":
            fields, body = f"Content-Type: application/sdp\r\nContent-Length: {len(SDP)}\r\n", SDP
        elif method == "SETUP":
            fields = "Session: 1\r\nTransport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n"
        elif method == "GET":
            fields = "Content-Type: multipart/x-mixed-replace;boundary=frame\r\n"
        prefix = f"HTTP/1.0 {status}" if method == "GET" else f"RTSP/1.0 {status}\r\nCSeq: {headers['cseq']}"
        self.wfile.write(f"{prefix}\r\n{fields}\r\n{body}".encode())
        if method in ("GET", "PLAY") and status == "200 OK":
            self.send_frames(self.send_jpeg if method == "GET" else self.send_rtp, self.server.endings.pop(0))
            return False
        return method != "GET"

    def send_frames(self, send_frame, ending):
        self.sequence_number, index = 0, 0
        while (index < FRAME_COUNT or ending == "never") and not self.server.is_stopped.is_set():
            send_frame(index)
            index += 1
            time.sleep(SEND_INTERVAL)
        self.server.has_sent_frames.set()
        if ending == "stall":
            self.server.is_stopped.wait()

    def send_jpeg(self, index):
        content = encode_image(render_numbered_frame(index % FRAME_COUNT), ".jpg")
        header = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(content)}\r\n\r\n"
        self.wfile.write(header.encode() + content + b"\r\n")

    def send_rtp(self, index):
        """One NAL unit per packet (RFC 6184), interleaved in the RTSP connection (RFC 2326)."""
        units = [unit.rstrip(b"\0") for unit in encode_h264_frames()[index % FRAME_COUNT].split(b"\0\0\1")[1:]]
        for unit in units:
            self.sequence_number += 1
            marker_and_type = 96 | (128 if unit is units[-1] else 0)
            header = struct.pack(">BBHII", 128, marker_and_type, self.sequence_number, index * 90000 // FRAME_RATE, 1)
            self.wfile.write(struct.pack(">cBH", b"$", 0, len(header + unit)) + header + unit)


@contextmanager
def serve_camera(scheme, *endings):
    """Serve one connection for each of `endings` ("close", "stall" or "never"), and refuse further ones."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), CameraHandler) as server:
        server.daemon_threads, server.endings = True, list(endings)
        server.is_stopped, server.has_sent_frames = threading.Event(), threading.Event()
        server.url = f"{scheme}://admin:{PASSWORD}@127.0.0.1:{server.server_address[1]}/video"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.is_stopped.set()
            server.shutdown()
