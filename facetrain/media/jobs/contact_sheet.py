"""A page of what blurring covered. It shows the original pixels, so it is for review and not for publication."""

import base64
import html
from collections import defaultdict
from threading import Lock

import numpy as np

from facetrain.core.image_io import encode_image
from facetrain.media.crop import compute_square_window, warp_image
from facetrain.media.jobs.records import serialize_covered_boxes

TILE_SIZE, TILE_MARGIN, MAX_TILE_COUNT = 96, 0.3, 10_000
PAGE_HEADER = """<!doctype html>
<meta charset="utf-8">
<title>Covered regions</title>
<style>
body { font: 14px sans-serif; margin: 1.5em }
h2 { font-size: 1em; margin-bottom: .4em }
figure { display: inline-block; margin: 0 .6em .6em 0; width: 120px; font-size: 10px; vertical-align: top }
img { display: block; width: 100% }
</style>
<h1>Covered regions</h1>
<p><b>This page shows the faces without blurring. Do not publish it.</b>
Each caption is an entry of <code>blurred</code> in detections.jsonl. A video shows a region where it first appears.</p>
"""


class ContactSheet:
    """Collects a thumbnail of each covered box, up to `MAX_TILE_COUNT`. Threads may share it."""

    def __init__(self) -> None:
        self._tiles: dict[str, list[str]] = defaultdict(list)
        self._box_count, self._lock = 0, Lock()

    def add_boxes(self, source_label: str, frame_index: int | None, image: np.ndarray, boxes: np.ndarray) -> None:
        for box in boxes:
            for region in serialize_covered_boxes(box[None], image.shape[1], image.shape[0]):
                with self._lock:
                    self._box_count += 1
                    if self._box_count > MAX_TILE_COUNT:
                        continue
                thumbnail = warp_image(image, compute_square_window(box, TILE_SIZE, TILE_MARGIN), TILE_SIZE)
                content = base64.b64encode(encode_image(thumbnail, ".jpg")).decode()
                caption = region if frame_index is None else f"frame {frame_index}<br>{region}"
                self._tiles[source_label].append(
                    f'<figure><img src="data:image/jpeg;base64,{content}"><figcaption>{caption}</figcaption></figure>'
                )

    def render_html(self) -> str:
        sections = [f"<h2>{html.escape(label)}</h2>\n{''.join(tiles)}" for label, tiles in sorted(self._tiles.items())]
        if self._box_count > MAX_TILE_COUNT:
            sections.insert(0, f"<p>Only {MAX_TILE_COUNT} of the {self._box_count} regions are shown.</p>")
        return PAGE_HEADER + "\n".join(sections)
