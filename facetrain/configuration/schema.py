"""The typed config of a training run. `configs/train.yaml` documents each key and holds its default.

A default here applies to a config that lacks the key: one from an older run, or from a recipe that omits it.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from facetrain.core.errors import FacetrainError

Node = dict[str, Any]  # a section that `instantiate_config` builds; the constructor validates its values
Auto = Literal["auto"]
Fraction = Annotated[float, Field(ge=0, le=1)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
NonNegativeInt = Annotated[int, Field(ge=0)]
PositiveInt = Annotated[int, Field(ge=1)]
Duration = str | int | float  # `parse_duration` checks the syntax


class _Section(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", allow_inf_nan=False)

    def to_dict(self) -> Node:
        """Return the keys that were set, as plain containers."""
        return self.model_dump(exclude_unset=True)


class OptimizerConfig(_Section, extra="allow"):
    """A `_target_` node; its other keys are the optimizer's arguments."""

    lr: NonNegativeFloat


class OptimConfig(_Section):
    optimizer: OptimizerConfig
    schedule: Node
    ema_decay: Fraction
    backbone_lr_scale: NonNegativeFloat = 1.0
    head_lr_scale: NonNegativeFloat = 1.0
    head_bias_lr_scale: NonNegativeFloat = 1.0
    roi_lr_scale: NonNegativeFloat = 1.0
    frozen_norm_fraction: Annotated[float, Field(ge=0, le=0.9)] = 0.0
    frozen_modules: list[str] = []


class TrainerConfig(_Section, extra="allow"):
    """Arguments of Lightning's `Trainer`, which validates those that are not listed here."""

    accelerator: str
    precision: str | int
    log_every_n_steps: PositiveInt
    strategy: str = "auto"
    compile: Auto | bool = False  # ours, not Lightning's


class ValidationConfig(_Section):
    checks: PositiveInt
    share: Fraction


class LoaderConfig(_Section):
    workers: Auto | NonNegativeInt
    cache_gb: NonNegativeFloat
    on_device: Auto | bool = False
    pool_gb: Auto | Annotated[float, Field(gt=0)] = "auto"
    batch_scale: Auto | PositiveInt = 1


class DistillationConfig(_Section):
    scores: Auto | Fraction
    boxes: Fraction
    features: NonNegativeFloat


class MixEntry(_Section):
    weight: Annotated[float, Field(ge=0, le=1000)]
    data: Node


class TrainConfig(_Section, extra="allow"):
    """Unlisted keys, such as the groups that `objective` interpolates or a user's own, are in `model_extra`."""

    name: str
    budget: Duration | None
    steps: PositiveInt | None
    seed: Annotated[int, Field(ge=0, lt=2**32)]
    run_dir: str | None
    from_run: str | None = None
    init: str | None
    init_modules: dict[str, str] = {}
    init_rate: NonNegativeFloat
    retention: Auto | NonNegativeFloat
    landmarks: Auto | bool
    class_names: list[str] = []
    save_every: Duration
    hold_out: bool
    train_share: Annotated[float, Field(gt=0, le=1)]
    cluster_anchors: bool
    mix: dict[str, MixEntry]
    teacher: str | None
    unlabelled: str | None
    distillation: DistillationConfig
    procedure: Node
    data: Node
    benchmark: Node
    inference: Node
    model: Node | None  # these four are None for a cascade
    objective: Node | None
    augment: Node | None = None
    optim: OptimConfig | None = None
    validation: ValidationConfig
    loader: LoaderConfig
    trainer: TrainerConfig
    logger: Node

    @model_validator(mode="after")
    def _check_dependent_keys(self) -> Self:
        if self.retention not in ("auto", 0) and not self.init:
            raise FacetrainError(f"retention={self.retention} needs initial weights; add init=WEIGHTS")
        if self.unlabelled and not self.teacher:
            raise FacetrainError(f"unlabelled={self.unlabelled} needs a detector to label it; add teacher=WEIGHTS")
        return self


def parse_config(config: Node | TrainConfig) -> TrainConfig:
    """Validate a composed or stored config. Raise `FacetrainError` with the first invalid key and its value."""
    try:
        return TrainConfig.model_validate(config)
    except ValidationError as error:
        raise FacetrainError(_describe_first_error(error, config)) from error


def _describe_first_error(error: ValidationError, config: object) -> str:
    details = error.errors()
    location, kind = details[0]["loc"], details[0]["type"]
    if kind == "missing":
        return f"the config has no {'.'.join(map(str, location))}; set it"
    keys = []
    for key in location:  # after the keys, a location names the member of a union
        if not (isinstance(config, dict) and key in config):
            break
        keys.append(key)
        config = config[key]
    dotted_key = ".".join(map(str, keys))
    if kind == "extra_forbidden":
        return f"{dotted_key}={config!r} is not a known key; see facetrain train --cfg"
    messages = [detail["msg"] for detail in details if detail["loc"][: len(keys)] == tuple(keys)]
    expected = " or ".join(message.removeprefix("Input should be ") for message in messages)
    return f"{dotted_key} must be {expected}, got {config!r}"
