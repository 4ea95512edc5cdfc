import json
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import optuna
import pytest
import yaml
from support.helpers import read_metrics
from support.training import stub_export

from facetrain.configuration.compose import compose_config, instantiate_config
from facetrain.search.annealing import AnnealingSampler
from facetrain.search.spaces import SearchSpace
from facetrain.search.study import run_search
from facetrain.search.trials import CostLimits

SMALL_SPACE = {
    "base": "ssd",
    "choices": {"width": [8, 16, 512]},
    "start": {"width": 8},
    "model": {"backbone": {"stem": 8, "widths": ["$width", 8, 8, 8], "depths": [0, 0, 0, 0]}},
}


def build_network(space, tokens):
    Path("model").mkdir(exist_ok=True)
    Path("model/candidate.yaml").write_text(space.format_model_yaml(tokens))
    return instantiate_config(compose_config(["model=candidate", "landmarks=false"], [Path()])["model"])


def test_the_blazeface_space_holds_both_published_editions():
    space = SearchSpace.load("blazeface")
    assert math.prod(map(len, space.choices.values())) == 23_514_624
    assert list(space.start_tokens.values()) == [2, 1, 3, 8, 2, 1, 2, 1, 1]
    second_edition = dict(zip(space.choices, [2, 1, 4, 8, 2, 5, 2, 4, 1], strict=True))
    assert [build_network(space, tokens).parameter_count for tokens in (space.start_tokens, second_edition)] == [
        58_756,
        97_156,
    ]
    assert build_network(space, second_edition | {"pairs": 0}).parameter_count < 50_000


def test_the_kestrel_space_starts_at_kestrel():
    space = SearchSpace.load("kestrel")
    kestrel = instantiate_config(compose_config(["model=kestrel_lite", "landmarks=false"])["model"])
    assert build_network(space, space.start_tokens).parameter_count == kestrel.parameter_count


def test_annealing_moves_one_token_at_a_time_and_improves():
    space = SearchSpace.load("blazeface")
    study = optuna.create_study(direction="maximize", sampler=(sampler := AnnealingSampler(space, seed=0)))
    for _ in range(120):
        current_tokens, trial = sampler.find_current_tokens(study.get_trials(False)), study.ask(space.distributions)
        assert sum(current_tokens[name] != token for name, token in trial.params.items()) <= 2
        study.tell(trial, sum(trial.params.values()) / 100)
    assert len({json.dumps(trial.params, sort_keys=True) for trial in study.trials}) == 120
    assert sum(sampler.find_current_tokens(study.trials).values()) == round(100 * study.best_value) >= 52  # of 57


def test_a_search_prunes_trains_resumes_and_writes_configs(demo, command, run_failing_command, monkeypatch):
    stub_export(monkeypatch)
    Path("space.yaml").write_text(yaml.safe_dump(SMALL_SPACE))
    recipe = "data=demo", f"data.root={demo}", "steps=4", "validation.checks=1", "augment.batches=[{side:128,images:4}]"
    arguments = "search", "--space", "space.yaml", "--size", "128", "--max_mmacs", "10", "--seed", "1", *recipe
    command(*arguments, "--trials", "1")
    printed = command(*arguments, "--trials", "2").out
    runs = sorted(Path("output/search/runs").iterdir())
    assert len(runs) == 2 and "trial_0 (" not in printed
    exhausted = command(*arguments, "--trials", "3", status=1)
    assert (
        "width=512" in (output := printed + exhausted.out) and "over a limit" in output and "in a row" in exhausted.err
    )
    assert all(name.startswith("demo/train_") for name in (runs[0] / "val.txt").read_text().split())
    assert f"{max(read_metrics(run)['demo_ap'] for run in runs):.4f}" in Path("output/search/pareto.md").read_text()
    assert Path("output/search/pareto.png").exists()
    suggested = printed.splitlines()[-1].split()[1:]
    assert yaml.safe_load(command(*suggested, "--cfg").out)["model"]["backbone"]["widths"][1:] == [8, 8, 8]
    assert "another recipe" in run_failing_command(*arguments, "seed=5")


@pytest.mark.parametrize("storage", [None, "sqlite:///study.db"])
@pytest.mark.parametrize("sampler", ["annealing", "pareto"])
def test_two_workers_share_a_study(sampler, storage, monkeypatch):
    def evaluate_trial(self, trial):
        tokens = [trial.suggest_int(name, 0, len(values) - 1) for name, values in self.space.choices.items()]
        trial.set_user_attr("mmacs", 1)
        return sum(tokens) / 100, float(tokens[0])

    monkeypatch.setattr("os.symlink", Mock(side_effect=PermissionError))  # as on Windows, without the privilege
    monkeypatch.setattr("facetrain.search.trials.TrialObjective.__call__", evaluate_trial)
    for name in ("build_checked_procedure", "parse_config", "resolve_config", "write_report"):
        monkeypatch.setattr(f"facetrain.search.study.{name}", lambda *_: None)
    space = SearchSpace.load("kestrel")
    with ThreadPoolExecutor(2) as pool:
        study, _ = pool.map(
            lambda _: run_search(space, CostLimits(), [], Path("shared"), 8, sampler, storage), range(2)
        )
    assert len(study.trials) in (8, 9) and [trial.params for trial in study.trials].count(space.start_tokens) == 1


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [("--space nonesuch", "blazeface or kestrel"), ("model=yunet", "model itself"), ("budget=3", "like 90s")],
)
def test_invalid_arguments_are_rejected_before_anything_is_written(arguments, reason, run_failing_command):
    assert reason in run_failing_command("search", *arguments.split()) and not Path("output").exists()
