from pathlib import Path

import pytest
import torch
import yaml
from support.helpers import MODELS, REPO

from facetrain.configuration.compose import compose_config
from facetrain.configuration.schema import parse_config
from facetrain.objectives.assigners.base import Targets
from facetrain.training.network.procedure import assemble_module

PUBLISHED_MODELS = sorted(path.stem.removesuffix("_paper") for path in REPO.glob("configs/experiment/*_paper.yaml"))


@pytest.mark.parametrize("model", MODELS)
def test_every_models_default_recipe_has_a_gradient_for_its_first_layer(model):
    module, augmentation = assemble_module(parse_config(compose_config([f"model={model}"])))
    size = min(shape.side for shape in augmentation.batches)
    box = torch.tensor([[0.3, 0.3, 0.6, 0.6]]) * size
    targets = Targets(box, torch.full((1, 5, 2), size / 2), torch.tensor([False]), torch.tensor([0]), torch.ones(1))
    module.training_step((torch.randint(256, (2, size, size, 3), dtype=torch.uint8), targets), 0).backward()
    assert next(module.network.backbone.parameters()).grad.abs().sum() > 0


@pytest.mark.parametrize("model", PUBLISHED_MODELS)
def test_every_published_recipe_builds_its_model(model):
    config = compose_config([f"experiment={model}_paper"])
    if config["model"]["backbone"].get("pretrained"):
        config["model"]["backbone"]["pretrained"] = False
    assert config["name"] == model
    assert assemble_module(parse_config(config))[0].budget.steps > 30_000


def test_blazefaces_published_recipe():
    config = compose_config(["experiment=blazeface_paper"])
    assert (config["steps"], config["augment"]["batches"]) == (320_000, [{"side": 640, "images": 32}])
    assert [config["steps"] * fraction for fraction in config["optim"]["schedule"]["milestones"]] == [240_000, 300_000]
    assert (config["optim"]["optimizer"]["lr"], config["optim"]["backbone_lr_scale"]) == (1e-3, 0.1)
    assert (config["assigner"]["threshold"], config["class_loss"]["negatives_per_positive"]) == (0.35, 3)


@pytest.mark.parametrize(
    ("model", "steps", "mean", "std", "lr_scales"),
    [
        ("blazeface_lite", 320_000, [123, 117, 104], 127.502231, (0.1, 2)),
        ("blazeface_fpn_ssh", 1000 * 402, [123, 117, 104], 127.502231, (0.1, 1)),
        ("faceboxes_paddle", 320_000, [123, 117, 104], 127.502231, (0.1, 2)),
        ("faceboxes", 300 * 403, [123, 117, 104], 1, (1, 1)),
        ("yunet_s", 640 * 403, [0, 0, 0], 1, (1, 1)),
    ],
)
def test_published_recipes_have_their_sources_steps_normalization_and_lr_scales(model, steps, mean, std, lr_scales):
    config = compose_config([f"experiment={model}_paper"])
    assert (config["steps"], config["model"]["mean"], config["model"]["std"]) == (steps, mean, [std] * 3)
    assert (config["optim"]["backbone_lr_scale"], config["optim"]["head_bias_lr_scale"]) == lr_scales


def test_a_budget_replaces_an_experiments_steps():
    config = parse_config(compose_config(["experiment=blazeface_paper", "budget=2m"]))
    assert (config.budget, config.steps) == ("2m", None)


@pytest.mark.parametrize("name", ["epoch=3-step=9.ckpt", "img (1)", "café", "a,b", "[x]", "2024", "it's", "${HOME}"])
def test_paths_are_taken_as_typed(name, command):
    config = yaml.safe_load(command("train", "--cfg", f"data.root={name}", f"run_dir={name}", f"init={name}").out)
    assert config["data"]["root"] == config["run_dir"] == config["init"] == str(Path.cwd() / name)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ("model=yunet assigner=iou", "compares faces with anchors"),
        ("model=yunet assigner=atss", "compares faces with anchors"),
        ("model=blazeface class_loss=objectness", "`objectness`"),
        ("model=blazeface backbone=yunet", "strides [8, 16, 32]"),
        ("model=blazeface +objective.head_weight=1", "head_anchors"),
        ("model=faceboxes augment=face_windows", "stride of 128"),
        ("backbone=torchvision model.backbone.name=alexnet", "cannot be a backbone"),
        ("backbone=timm model.backbone.name=nonesuch", "timm has no model"),
        ("data=demo landmarks=true", "no landmarks"),
        ("model=blazefaec", "blazeface_lite"),
        ("bugdet=5m", "bugdet"),
        ("budget=5", "like 90s"),
        ("budget=5m steps=10", "both"),
        ("steps=0", "steps must be greater than or equal to 1, got 0"),
        ("seed=true", "seed must be a valid integer, got True"),
        ("inference.suppression=soft", "nms or blend"),
        ("inference.padding=mirror", "padding must be constant or symmetric, got mirror"),
        ("optim.optimizer.lr=fast", "optim.optimizer.lr must be a valid number, got 'fast'"),
        ("validation.checks=0", "validation.checks"),
        ("loader.workers=many", "loader.workers must be 'auto' or a valid integer, got 'many'"),
        ("loader.on_device=yes", "loader.on_device must be 'auto' or a valid boolean, got 'yes'"),
        ("+optim.neck_lr_scale=2", "optim.neck_lr_scale=2 is not a known key"),
        ("~validation.share", "the config has no validation.share"),
        ("init_rate=nan", "init_rate must be a finite number"),
        ("save_every=7", "save_every=7"),
        ("logger._target_=my_parts.Logger", "No module named 'my_parts'"),
        ("trainer.precision=7", "trainer"),
        ("loader.cache_gb=-1", "loader.cache_gb"),
        ("trainer=ddp", "torchrun"),
        ("trainer.devices=2", "trainer=ddp"),
        ("teacher=nowhere.onnx", "nowhere.onnx"),
        ("unlabelled=.", "teacher="),
        ("mix.more.root=.", "mix.more.data="),
        ("mix.more.data=demo mix.more.weight=lots", "mix.more.weight"),
        ("model=kestrel augment.batches=[{side:128,images:2,tiles:[3]}]", "tiles"),
        ("model=retinanet model.neck=null", "shared head"),
        ("model=kestrel data=demo cluster_anchors=true", "no anchors"),
        ("model=hog_svm augment=mosaic", "no use for augment"),
        ("model=hog_svm procedure.cell=5", "procedure.side must be a multiple of procedure.cell=5, got 36"),
        ("model=hog_svm logger=tensorboard", "omit logger="),
        ("model=mtcnn data=voc data.multi_class=true", "detects one class"),
        ("model=viola_jones procedure.recall=2", "procedure.recall must be in [0.5, 1], got 2"),
        ("model=mtcnn teacher=kestrel", "no use for teacher"),
        ("model=viola_jones procedure.scales.factor=1", "factor"),
        ("model.backbone._target_=my_parts.Net", "No module named 'my_parts'"),
        ("data=voc", "data.root="),
        ("init=nowhere.ckpt", "nowhere.ckpt"),
        ("retention=1", "add init="),
        ("init=kestrel retention=-1", "retention must be"),
        ("resume=nowhere", "nowhere"),
        ("--from_run nowhere", "nowhere has no config.yaml"),
        ("data.download=false", "data=demo"),
    ],
)
def test_invalid_configs_are_rejected_in_one_line_before_anything_is_written(overrides, reason, run_failing_command):
    assert reason in run_failing_command("train", *overrides.split())
    assert not Path("output").exists()
