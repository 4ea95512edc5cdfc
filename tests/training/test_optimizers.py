import copy

import pytest
import torch

from facetrain import FacetrainError
from facetrain.configuration.compose import compose_config, instantiate_config
from facetrain.training.optim.muon import Muon, orthogonalize_matrices
from facetrain.training.optim.optimizers import RMSProp, build_parameter_groups
from facetrain.training.optim.schedules import LinearDecay, StepDecay, parse_duration

MATRIX_SHAPES = [(8, 24), (24, 8), (64, 96), (8, 24), (8, 40)]


def create_parameters(shapes):
    torch.manual_seed(0)
    return [torch.nn.Parameter(torch.randn(shape)) for shape in shapes]


def take_steps(optimizer, parameters, seeds=(1, 2, 3)):
    """Return the change of each parameter after one step per seed, on seeded random gradients."""
    initial_values = [parameter.detach().clone() for parameter in parameters]
    for seed in seeds:
        torch.manual_seed(seed)
        for parameter in parameters:
            parameter.grad = torch.randn(parameter.numel()).view(parameter.shape)
        optimizer.step()
    return [parameter.detach() - values for parameter, values in zip(parameters, initial_values, strict=True)]


def build_muon(parameters, lr=0.1):
    matrices, vectors = [p for p in parameters if p.ndim > 1], [p for p in parameters if p.ndim == 1]
    return Muon([{"params": matrices, "use_muon": True}, {"params": vectors}], lr, 0.05)


@pytest.mark.parametrize("lr", [0.1, torch.tensor(0.1)])
def test_muon_equals_torchs_muon_on_matrices_and_adamw_on_vectors(lr):
    parameters, references = (create_parameters([*MATRIX_SHAPES, (7,), (3,)]) for _ in range(2))
    actual = take_steps(build_muon(parameters, lr), parameters)
    torch_muon = torch.optim.Muon(references[:5], 0.1, 0.05, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    for change, expected in zip(actual[:5], take_steps(torch_muon, references), strict=False):
        assert (change - expected).norm() < 0.05 * expected.norm()  # torch's computes in bfloat16
    adamw = torch.optim.AdamW(references[5:], 0.1, (0.9, 0.99), weight_decay=0.05)
    torch.testing.assert_close(actual[5:], take_steps(adamw, references)[5:])


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_muon_treats_a_kernel_as_a_matrix_in_either_memory_format(memory_format):
    (matrix,) = create_parameters([(8, 36)])
    kernel = torch.nn.Parameter(matrix.detach().view(8, 4, 3, 3).clone(memory_format=memory_format))
    (actual,), (expected,) = (take_steps(build_muon([p]), [p]) for p in (kernel, matrix))
    torch.testing.assert_close(actual.flatten(1), expected)


def test_muon_resumes_exactly_and_skips_parameters_without_gradients():
    parameters = create_parameters([(8, 24), (7,), (5,)])
    optimizer = build_muon(parameters)
    take_steps(optimizer, parameters[:2])
    assert torch.equal(parameters[2], create_parameters([(8, 24), (7,), (5,)])[2])
    copies = copy.deepcopy(parameters)
    resumed = build_muon(copies)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    torch.testing.assert_close(take_steps(resumed, copies), take_steps(optimizer, parameters), rtol=0, atol=0)


def test_padding_the_gram_matrices_does_not_change_the_result():
    batches = [parameter.detach() for parameter in create_parameters([(2, *shape) for shape in MATRIX_SHAPES])]
    torch.testing.assert_close(orthogonalize_matrices(batches, 128), orthogonalize_matrices(batches), rtol=0, atol=1e-4)


def test_rmsprop_has_epsilon_inside_the_square_root():
    parameter = torch.nn.Parameter(torch.ones(1))
    parameter.grad = torch.tensor([5e-4])
    RMSProp([parameter], lr=1.0, weight_decay=5e-4).step()
    assert parameter.item() == pytest.approx(1 - 1e-3 / (0.05e-6 + 1e-6) ** 0.5, abs=1e-6)


def test_parameter_groups_have_their_lr_scales_and_weight_decay():
    network = instantiate_config(compose_config()["model"])
    groups = {parameter: group for group in build_parameter_groups(network, 0.1, 2.0) for parameter in group["params"]}
    assert len(groups) == len(list(network.parameters()))
    for name, expected in [
        ("backbone.stages.0.0.0.weight", (0.1, True, True)),
        ("backbone.stages.0.0.1.weight", (1.0, False, False)),
        ("head.levels.0.boxes.weight", (1.0, True, False)),
        ("head.levels.0.boxes.bias", (2.0, False, False)),
    ]:
        group = groups[network.get_parameter(name)]
        assert (group["lr_scale"], "weight_decay" not in group, group["use_muon"]) == expected


def test_schedules_warm_up_and_decay():
    assert [LinearDecay(3, 0.5)(*point) for point in [(0, 0), (3, 0.5), (9, 0.75), (9, 1)]] == [0.25, 1, 0.5, 0]
    assert [StepDecay(0, [0.5, 0.9])(9, progress) for progress in (0.4, 0.5, 0.95)] == pytest.approx([1, 0.1, 0.01])


def test_durations_are_parsed_or_rejected():
    assert [parse_duration(text, "budget") for text in ("90s", "5m", "1.5H", "1h30m")] == [90, 300, 5400, 5400]
    for text in (10, "0s", "-5m", "soon"):
        with pytest.raises(FacetrainError, match="like 90s"):
            parse_duration(text, "budget")
