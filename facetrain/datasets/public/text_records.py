"""The text format of WIDER's and FDDB's labels and predictions: a name, a count, and that many rows of numbers."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from facetrain.core.errors import FacetrainError
from facetrain.core.file_io import read_lines
from facetrain.core.parsing import parse_numbers


class Block(NamedTuple):
    """One image's record. `lines` are `(line_number, text)`, which `rows` parses on demand."""

    source: Path
    name: str
    lines: list[tuple[int, str]]

    def parse_rows(self, widths: tuple[int, ...]) -> np.ndarray:
        """Parse the rows as float64. The column count is one of `widths`, and `widths[0]` if there are no rows."""
        if not self.lines:
            return np.zeros((0, widths[0]))
        try:
            rows = np.loadtxt([text for _, text in self.lines], ndmin=2, comments=None)
        except ValueError:
            rows = np.zeros((0, 0))
        if rows.shape[1] in widths:
            return rows
        first_width = len(self.lines[0][1].split())
        expected = (first_width,) if first_width in widths else widths
        line_number, text = next(
            (line for line in self.lines if len(parse_numbers(line[1])) not in expected), self.lines[0]
        )
        expected_text = " or ".join(map(str, expected))
        raise FacetrainError(
            f"{self.source}:{line_number}: expected {expected_text} numbers, got {text[:60]!r}; correct the line"
        )


def read_blocks(path: Path) -> list[Block]:
    lines, blocks, index = read_lines(path), [], 0
    while index < len(lines):
        line_number, name = lines[index]
        count = lines[index + 1][1] if index + 1 < len(lines) else ""
        values = parse_numbers(count)  # Pytorch_Retinaface writes a count of 1 as 1.0
        if not (len(values) == 1 and values[0].is_integer() and 0 <= values[0] < 1e9):
            raise FacetrainError(
                f"{path}:{line_number}: expected an image's name and then its number of rows, got {name[:60]!r} and "
                f"{count[:30]!r}; check these lines and the count before them"
            )
        start, index = index + 2, index + 2 + int(values[0])
        if index > len(lines):
            raise FacetrainError(
                f"{path}:{line_number}: {count} rows are announced and {len(lines) - start} follow; correct it"
            )
        blocks.append(Block(path, name.replace("\\", "/"), lines[start:index]))
        if index == start < len(lines) and len(row := parse_numbers(lines[index][1])) >= 4 and not any(row):
            index += 1  # WIDER follows a count of 0 with a row of zeros
    return blocks
