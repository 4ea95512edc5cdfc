"""`device="cuda"` on ONNX Runtime. Only the native session is mocked, so its Python fallback logic is the real one."""

import pytest
from support.helpers import PORTRAIT

import facetrain
from facetrain.inference.backends.sessions import import_onnxruntime

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


@pytest.fixture
def install_gpu_build(monkeypatch):
    """Return a function that mocks onnxruntime-gpu, whose CUDA provider fails at `failing_stage`."""
    import_onnxruntime()
    from onnxruntime.capi import _pybind_state as native

    def install(failing_stage):
        class NativeSession(native.InferenceSession):
            def initialize_session(self, providers, _options, disabled_optimizers):
                self.has_cuda = CUDA in providers and failing_stage != "libraries"
                if self.has_cuda and failing_stage == "device":
                    raise RuntimeError("CUDA failure 100: no CUDA-capable device is detected")
                super().initialize_session([CPU], [{}], disabled_optimizers)

            def get_providers(self):
                return [CUDA] * self.has_cuda + [CPU]

            def run(self, *arguments):
                if self.has_cuda and failing_stage == "run":
                    raise native.EPFail("CUDA failure 2: out of memory")
                return super().run(*arguments)

        monkeypatch.setattr(native, "InferenceSession", NativeSession)
        monkeypatch.setattr(native, "get_available_providers", lambda: [CUDA, CPU])
        monkeypatch.setattr("onnxruntime.get_available_providers", lambda: [CUDA, CPU])
        return native

    return install


def test_a_cpu_build_is_refused_with_advice_that_needs_no_other_package(monkeypatch):
    monkeypatch.setattr(import_onnxruntime(), "get_available_providers", lambda: [CPU])
    with pytest.raises(facetrain.FacetrainError, match=r"no CUDA provider.*runtime torch") as error:
        facetrain.load("kestrel/model.onnx", device="cuda")
    assert "onnxruntime-gpu" not in str(error.value)


@pytest.mark.parametrize(("failing_stage", "cause"), [("libraries", "did not load"), ("device", "CUDA failure 100")])
def test_a_provider_that_fails_to_start_is_an_error_only_for_device_cuda(failing_stage, cause, install_gpu_build):
    install_gpu_build(failing_stage)
    with pytest.raises(facetrain.FacetrainError, match=cause):
        facetrain.load("kestrel/model.onnx", device="cuda")
    assert len(facetrain.load("kestrel/model.onnx", runtime="onnxruntime")(PORTRAIT)) == 1


def test_a_provider_error_during_inference_does_not_switch_to_the_cpu(install_gpu_build):
    native = install_gpu_build("run")
    with pytest.raises(native.EPFail, match="out of memory"):
        facetrain.load("kestrel/model.onnx", device="cuda")(PORTRAIT)


def test_a_working_provider_detects(install_gpu_build):
    install_gpu_build(None)
    assert len(facetrain.load("kestrel/model.onnx", device="cuda")(PORTRAIT)) == 1
