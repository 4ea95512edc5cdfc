"""A search space: a base model, lists of choices, and the position of each choice in the model's config."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from optuna.distributions import BaseDistribution, IntDistribution

from facetrain.configuration.compose import CONFIG_DIRECTORY
from facetrain.core.errors import FacetrainError
from facetrain.core.parsing import read_yaml

Tokens = Mapping[str, int]  # an index into each list of choices


@dataclass(frozen=True)
class SearchSpace:
    """The content of a space's YAML file.

    Attributes:
        base: The `model=` whose recipe every candidate uses.
        choices: Values by name, in ascending order of size.
        start: The values of the first candidate.
        model: Merged into the base's `model` section, with `$NAME` as the placeholder of a choice.
    """

    base: str
    choices: dict[str, list[Any]]
    start: dict[str, Any]
    model: dict[str, Any]

    @classmethod
    def load(cls, name: str) -> "SearchSpace":
        """Read a bundled space by its name, or a YAML file by its path."""
        bundled_paths = {path.stem: path for path in CONFIG_DIRECTORY.glob("space/*.yaml")}
        if not (path := bundled_paths.get(name, Path(name))).is_file():
            raise FacetrainError(f"there is no space {name}; use {' or '.join(sorted(bundled_paths))}, or a YAML file")
        try:
            space = cls(**read_yaml(path))
            space.format_model_yaml(space.start_tokens)
        except (TypeError, KeyError, ValueError, AttributeError) as error:
            raise FacetrainError(
                f"{path} needs base, choices, a start that is among them, and a model that names only them ({error})"
            ) from error
        return space

    @property
    def start_tokens(self) -> dict[str, int]:
        return {name: values.index(self.start[name]) for name, values in self.choices.items()}

    @property
    def distributions(self) -> dict[str, BaseDistribution]:
        """Integers instead of categories, so that a sampler knows which values are adjacent."""
        return {name: IntDistribution(0, len(values) - 1) for name, values in self.choices.items()}

    def decode_tokens(self, tokens: Tokens) -> dict[str, Any]:
        return {name: values[tokens[name]] for name, values in self.choices.items()}

    def format_model_yaml(self, tokens: Tokens) -> str:
        """Return one candidate as a file of the config group `model`."""
        content = {
            "defaults": [self.base, "_self_"],
            "model": _substitute_values(self.model, self.decode_tokens(tokens)),
        }
        return "# @package _global_\n" + yaml.safe_dump(content, sort_keys=False, default_flow_style=None)


def _substitute_values(node: Any, values: dict[str, Any]) -> Any:
    if isinstance(node, dict):
        return {key: _substitute_values(child, values) for key, child in node.items()}
    if isinstance(node, list):
        return [_substitute_values(child, values) for child in node]
    return values[node[1:]] if isinstance(node, str) and node.startswith("$") and node[1:2] != "{" else node
