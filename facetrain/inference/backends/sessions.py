"""An ONNX graph on ONNX Runtime or on OpenVINO, behind one interface."""

import math
import os
import platform
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from facetrain.core.errors import FacetrainError, get_first_line, require_module
from facetrain.core.parallel import get_cpu_count

Shape = tuple[int, ...]
Program = Callable[[np.ndarray], list[np.ndarray]]

CUDA_PROVIDER, CPU_PROVIDER = "CUDAExecutionProvider", "CPUExecutionProvider"
MAX_STATIC_SHAPES, MAX_SMALL_STATIC_SHAPES = 16, 12  # crops of varied sizes leave slots for whole frames
MAX_SMALL_PIXELS = 256 * 256
MAX_TOTAL_STATIC_PIXELS = 2 * 2048 * 2048  # a program keeps its activations: up to 200 bytes a pixel for each caller
MIN_FREQUENT_PIXELS = 8_000_000  # a shape that has had this much input is likely to recur
CALL_OVERHEAD_PIXELS = 200_000


class Port(NamedTuple):
    name: str
    shape: list[Any]  # a dynamic axis is not an int


class Session(ABC):
    """A graph with one input, ready to run. Threads may share it.

    A graph that is compiled for a static shape has its priors and memory layouts precomputed. So a recurring shape,
    such as that of a camera's frames, gets its own program.

    Args:
        graph: The file's content.
        source: Its name in errors.
        threads: Default: every core that the process may use.
        device: "cpu", "cuda", or "auto" for CUDA where the runtime has it.
    """

    runtime: str
    input: Port
    outputs: list[Port]
    metadata: dict[str, str]
    compiles_lazily: bool  # whether compilation is deferred to the first call
    max_static_pixels: int

    def __init__(self, graph: bytes, source: object, threads: int | None = None, device: str = "auto") -> None:
        self.graph, self.source, self.threads, self.device = graph, source, threads or get_cpu_count(), device
        self._static_programs: dict[Shape, Program] = {}
        self._pixel_counts: Counter[Shape] = Counter()
        self._lock = threading.Lock()
        try:
            self._dynamic_program = self._open()
        except FacetrainError:
            raise
        except Exception as error:  # the runtimes' exceptions share no base class
            message = f"{source} is not a whole ONNX file or checkpoint ({get_first_line(error)[-80:]}); fetch it again"
            raise FacetrainError(message) from error

    @abstractmethod
    def _open(self) -> Program:
        """Set `input`, `outputs` and `metadata`, and return the program for inputs of any shape."""

    @abstractmethod
    def _compile_for_shape(self, shape: Shape) -> Program: ...

    def __call__(self, images: np.ndarray, names: list[str] | None = None) -> list[np.ndarray]:
        outputs = self._select_program(images)(images)
        if names is None:
            return outputs
        by_name = {port.name: output for port, output in zip(self.outputs, outputs, strict=True)}
        return [by_name[name] for name in names]

    def _select_program(self, images: np.ndarray) -> Program:
        shape, pixel_count, programs = images.shape, images.size // 3, self._static_programs
        if shape not in programs and pixel_count <= self.max_static_pixels:
            with self._lock:
                if shape not in programs and self._has_capacity(pixel_count):
                    self._pixel_counts[shape] += pixel_count + CALL_OVERHEAD_PIXELS
                    if self._pixel_counts[shape] >= MIN_FREQUENT_PIXELS or (self.compiles_lazily and not programs):
                        programs[shape] = self._compile_for_shape(shape)
        return programs.get(shape, self._dynamic_program)

    def _has_capacity(self, pixel_count: int) -> bool:
        """Whether a static program for `pixel_count` pixels fits within the limits on their count and memory."""
        max_count = MAX_STATIC_SHAPES if pixel_count > MAX_SMALL_PIXELS else MAX_SMALL_STATIC_SHAPES
        total_pixels = pixel_count + sum(math.prod(shape) // 3 for shape in self._static_programs)
        return len(self._static_programs) < max_count and total_pixels <= MAX_TOTAL_STATIC_PIXELS


def import_onnxruntime() -> Any:
    """Import the module with its telemetry disabled."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def uses_cuda_provider(device: str) -> bool:
    return device != "cpu" and CUDA_PROVIDER in import_onnxruntime().get_available_providers()


class OrtSession(Session):
    runtime = "onnxruntime"
    compiles_lazily, max_static_pixels = False, 640 * 640  # a static shape saves 0.1 ms at any size

    def _open(self) -> Program:
        self._session = session = self._create_session({})
        self.input, *_ = (Port(port.name, port.shape) for port in session.get_inputs())
        self.outputs = [Port(port.name, port.shape) for port in session.get_outputs()]
        self.metadata = session.get_modelmeta().custom_metadata_map
        return lambda images: session.run(None, {self.input.name: images})

    def run_named_inputs(self, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Run a graph that has several inputs."""
        return dict(zip((port.name for port in self.outputs), self._session.run(None, inputs), strict=True))

    def _compile_for_shape(self, shape: Shape) -> Program:
        session = self._create_session(
            {axis: length for axis, length in zip(self.input.shape, shape, strict=True) if type(axis) is str}
        )
        return lambda images: session.run(None, {self.input.name: images})

    def _create_session(self, axes: dict[str, int]) -> Any:
        onnxruntime = import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.threads
        options.log_severity_level = 4  # errors are raised; they need not be printed too
        for name, length in axes.items():
            options.add_free_dimension_override_by_name(name, length)
        if self.device == "cuda":
            return self._create_cuda_session(options)
        providers = [CUDA_PROVIDER] * uses_cuda_provider(self.device) + [CPU_PROVIDER]
        return onnxruntime.InferenceSession(self.graph, options, providers)

    def _create_cuda_session(self, options: Any) -> Any:
        """Create a session on the CUDA provider, or raise `FacetrainError`.

        By default ONNX Runtime retries on the CPU after a provider error, at creation and in `run`. It also omits,
        without an exception, a provider whose shared libraries do not load.
        """

        def create_error(cause: str) -> FacetrainError:
            return FacetrainError(
                f"ONNX Runtime cannot run {self.source} on device cuda ({cause}); use device cpu, "
                "or runtime torch with a model name, run directory or checkpoint"
            )

        if not uses_cuda_provider(self.device):
            raise create_error("this build has no CUDA provider")
        providers = [CUDA_PROVIDER, CPU_PROVIDER]  # the second runs operators that have no CUDA kernel
        try:
            session = import_onnxruntime().InferenceSession(self.graph, options, providers, enable_fallback=False)
        except RuntimeError as error:
            raise create_error(get_first_line(error)) from error
        if CUDA_PROVIDER not in session.get_providers():
            raise create_error("the CUDA or cuDNN libraries did not load")
        return session


@cache
def get_openvino_core() -> Any:
    """Return the process-wide core, which is never destroyed.

    Each core installs an alternate signal stack. Cores destroyed out of order leave a freed stack installed, and the
    next signal crashes the process.
    """
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # or the import sends an event
    import openvino

    return openvino.Core()


class OpenVinoSession(Session):
    """On the CPU. A float graph runs in bfloat16 where the processor has it, except for its decoding.

    A graph with a second stage stays in float32: bfloat16 would round the first stage's boxes by several pixels.
    """

    runtime = "openvino"
    compiles_lazily, max_static_pixels = True, 2048 * 2048  # a static shape halves the latency

    def _open(self) -> Program:
        if self.device == "cuda":
            raise FacetrainError("OpenVINO does not run on CUDA; use device cpu, or another runtime")
        if not find_spec("openvino"):
            raise FacetrainError("OpenVINO is not installed; install facetrain's extra: pip install '.[openvino]'")
        require_module("onnx", "the OpenVINO runtime")
        from facetrain.inference.backends.openvino_graph import adapt_to_openvino

        self._model = model = get_openvino_core().read_model(adapt_to_openvino(self.graph))
        self.input, *_, self.outputs = *map(_describe_port, model.inputs), list(map(_describe_port, model.outputs))
        metadata = model.get_rt_info(["framework"]).astype(dict) if model.has_rt_info(["framework"]) else {}
        self.metadata = {key: value.astype(str) for key, value in metadata.items()}
        return self._create_request_pool(model)

    def _compile_for_shape(self, shape: Shape) -> Program:
        model = self._model.clone()
        model.reshape(list(shape))
        return self._create_request_pool(model)

    def _create_request_pool(self, model: Any) -> Program:
        """A compiled model serves one call at a time, so each concurrent caller gets its own."""
        settings: dict[str, Any] = {"INFERENCE_NUM_THREADS": self.threads, "NUM_STREAMS": 1}
        settings["ENABLE_CPU_PINNING"] = False
        if any(node.get_type_name() in ("FakeQuantize", "NonMaxSuppression") for node in model.get_ops()):
            # Fused elementwise kernels round differently for static and dynamic shapes, which int8 layers magnify.
            settings |= {"INFERENCE_PRECISION_HINT": "f32", "SNIPPETS_MODE": "DISABLE"}
        idle_requests: list[Any] = []
        compiled_models: list[Any] = []

        def compile_instance() -> Any:
            core = get_openvino_core()
            if compiled_models:  # copying takes a quarter of the time
                return core.import_model(compiled_models[0].export_model(), "CPU", settings)
            compiled_models.append(
                instance := core.compile_model(model, "CPU", settings)
            )  # two threads may both get here
            return instance

        def run(images: np.ndarray) -> list[np.ndarray]:
            try:
                request = idle_requests.pop()
            except IndexError:
                request = compile_instance().create_infer_request()
            outputs = list(request.infer(images, share_inputs=True).values())
            idle_requests.append(request)
            return outputs

        return run


def _describe_port(port: Any) -> Port:
    return Port(port.any_name, [axis.get_length() if axis.is_static else None for axis in port.partial_shape])


SESSIONS: dict[str, type[Session]] = {
    session_class.runtime: session_class for session_class in (OrtSession, OpenVinoSession)
}


def is_runtime_available(runtime: str) -> bool:
    """Whether `runtime="auto"` may select it. OpenVINO's speed and accuracy were measured only on x86."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return runtime == OrtSession.runtime or (
        runtime == OpenVinoSession.runtime and is_x86 and bool(find_spec("openvino"))
    )
