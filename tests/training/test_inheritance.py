"""`init=RUN` takes the run's stored model, and `from_run=RUN` its whole config."""

from pathlib import Path

import pytest
import torch
import yaml

from facetrain import FacetrainError
from facetrain.configuration.compose import compose_config
from facetrain.configuration.schema import parse_config
from facetrain.models.checkpoints import EMA_PREFIX, describe_model, rebuild_network, write_checkpoint
from facetrain.training.config_resolution import copy_auto_values, resolve_config
from facetrain.training.initialization import build_model_spec
from facetrain.training.network.procedure import assemble_module


def write_run(*overrides, name=None):
    """Write `run/` with untrained weights, and return its config and network."""
    config = compose_config(["landmarks=false", *overrides])
    config["name"] = name or config["name"]
    network = rebuild_network(config["model"])
    spec = build_model_spec(parse_config(config), network.stride)
    spec.origin["model"] = config["name"]
    state = {EMA_PREFIX + key: tensor for key, tensor in network.state_dict().items()}
    write_checkpoint({"state_dict": state} | describe_model(config["model"], spec), Path("run/best.ckpt"))
    Path("run/config.yaml").write_text(yaml.safe_dump(config))
    return config, network


@pytest.mark.parametrize(
    ("overrides", "name"),
    [
        ("model=blazeface backbone=blazenet_lite inference.iou=0.5", None),
        (
            "model=kestrel landmarks=true model.neck.width=16 model.roi_extractor.crop_scale=2.5 ~model.second_pass",
            None,
        ),
        # The default recipe's assigner has size ranges for two levels only.
        ("model=kestrel_lite backbone=yunet model.neck.levels=3 model.priors.strides=[8,16,32] assigner=simota", None),
        # The default batch side of 288 is not a multiple of the stride, 128.
        (
            "model=blazeface backbone=faceboxes model.priors.strides=[32,64,128] model.priors.sizes=[[32],[64],[99]]",
            None,
        ),
        ("model=kestrel_lite", "trial_17"),  # from a --config-dir that is not given again
    ],
)
def test_init_alone_rebuilds_the_stored_network(overrides, name):
    expected, network = write_run(*overrides.split(), name=name)
    config = copy_auto_values(parse_config(resolve_config(["init=run"])), parse_config(expected))
    for key in ("name", "model", "inference", "objective"):
        assert getattr(config, key) == expected[key]
    module, _ = assemble_module(config)
    torch.testing.assert_close(module.network.state_dict(), network.state_dict())


def test_overrides_and_experiments_take_precedence_over_stored_values():
    write_run(
        "model=kestrel",
        "landmarks=true",
        "model.roi_extractor.crop_scale=2.5",
        "+model.roi_extractor.min_face_size=3",
        "assigner=simota",
        "+model.mean=[0,0,0]",
    )
    config = resolve_config(
        ["init=run", "model.roi_extractor.min_face_size=16", "model.mean=[1,1,1]", "assigner.top_k=4"]
    )
    assert [config["model"]["roi_extractor"][key] for key in ("crop_scale", "min_face_size")] == [2.5, 16]
    assert config["model"]["mean"] == [1, 1, 1]
    assert config["objective"]["assigner"] == compose_config(["assigner=simota", "assigner.top_k=4"])["assigner"]
    assert "sizes" in resolve_config(["init=run", "assigner=simota_sized"])["objective"]["assigner"]
    model = resolve_config(["init=run", "experiment=kestrel_shipped", "landmarks=false"])["model"]
    assert model["proposal_selector"]["proposals_per_megapixel"] == 280
    assert (model["roi_extractor"]["min_face_size"], model["roi_head"]["landmarks"]) == (3, False)
    with pytest.raises(FacetrainError, match=r"model\.roi_extractor\.contxt"):
        resolve_config(["init=run", "model.roi_extractor.contxt=2"])


def test_a_pretrained_backbone_is_not_downloaded_again():
    write_run("backbone=torchvision", "model.backbone.name=mobilenet_v3_small", "model.backbone.pretrained=true")
    assert resolve_config(["init=run"])["model"]["backbone"]["pretrained"] is False


def test_a_stored_objective_runs_no_foreign_code():
    write_run("class_loss._target_=subprocess.Popen")
    with pytest.raises(FacetrainError, match=r"subprocess\.Popen"):
        resolve_config(["init=run"])
    assert "Focal" in resolve_config(["init=run", "class_loss=focal"])["objective"]["class_loss"]["_target_"]
    with pytest.raises(FacetrainError, match=r"subprocess\.Popen"):
        resolve_config(["from_run=run"])


@pytest.mark.parametrize(
    "overrides",
    ["", "seed=3 assigner.top_k=4 optim.optimizer.lr=0.5", "data=voc data.root=a,b logger=tensorboard box_loss=eiou"],
)
def test_from_run_gives_the_config_of_the_original_command_with_the_overrides(overrides):
    original = ["model=yunet", "model.neck.width=24", "steps=7"]
    write_run(*original, "run_dir=run")
    expected = compose_config(["landmarks=false", *original, *overrides.split(), "from_run=run"])
    assert resolve_config(["from_run=run", *overrides.split()]) == expected


def test_from_run_replaces_steps_by_a_budget_and_keeps_the_model():
    write_run("steps=7")
    config = resolve_config(["from_run=run", "budget=1m"])
    assert (config["budget"], config["steps"]) == ("1m", None)
    with pytest.raises(FacetrainError, match="keeps the run's model"):
        resolve_config(["from_run=run", "model=yunet"])
