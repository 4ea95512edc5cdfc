"""The options of an export, validated before torch is imported."""

from dataclasses import dataclass

from facetrain.core.errors import FacetrainError

SUFFIXES = {"onnx": ".onnx", "ncnn": "_ncnn", "litert": ".tflite"}  # by format; an ncnn export is a directory
MAX_INPUT_SIZE = 8000


@dataclass(frozen=True)
class ExportOptions:
    """See `facetrain.export_model`."""

    format: str = "onnx"
    size: tuple[int, int] | None = None
    opencv: bool = False
    nms: bool = False
    threshold: float | None = None
    int8: bool = False

    def __post_init__(self) -> None:
        if self.format not in SUFFIXES:
            raise FacetrainError(f"there is no format {self.format!r}; use one of {', '.join(SUFFIXES)}")
        sizes = self.size if isinstance(self.size, tuple | list) else ()
        is_valid_size = len(sizes) == 2 and all(isinstance(size, int) and 0 < size <= MAX_INPUT_SIZE for size in sizes)
        if self.size is not None and not is_valid_size:
            raise FacetrainError(f"size must be (height, width), each in [1, {MAX_INPUT_SIZE}], got {self.size!r}")
        if self.threshold is not None and not (isinstance(self.threshold, int | float) and 0 < self.threshold <= 1):
            raise FacetrainError(f"threshold must be in (0, 1], got {self.threshold!r}")
        for flag, other_flag, is_conflict in (
            ("--opencv", "--size", self.opencv and self.size),
            ("--opencv", "--nms", self.opencv and self.nms),
            ("--opencv", f"--format {self.format}", self.opencv and self.format != "onnx"),
            ("--nms", f"--format {self.format}", self.nms and self.format != "onnx"),
            ("--int8", "--format ncnn", self.int8 and self.format == "ncnn"),
        ):
            if is_conflict:
                raise FacetrainError(f"{flag} cannot be combined with {other_flag}; omit one of them")

    @property
    def file_name_suffix(self) -> str:
        """What the default output name adds to the name of the weights."""
        size = "_{}x{}".format(*self.size) if self.size else ""
        return "_opencv" * self.opencv + size + "_nms" * self.nms + "_int8" * self.int8 + SUFFIXES[self.format]
