"""A study's Pareto front, as a table, a plot and model configs."""

from pathlib import Path

from optuna import Study
from optuna.trial import FrozenTrial, TrialState

from facetrain.core.file_io import write_file
from facetrain.evaluation.reporting.plots import open_chart
from facetrain.evaluation.reporting.tables import format_markdown_table
from facetrain.search.spaces import SearchSpace


def _list_pareto_front(study: Study) -> list[FrozenTrial]:
    return sorted(study.best_trials, key=lambda trial: trial.values[1])


def format_pareto_front(study: Study, space: SearchSpace) -> str:
    rows = [
        [
            f"trial_{trial.number}",
            f"{trial.values[0]:.4f}",
            f"{trial.values[1]:.2f}",
            f"{trial.user_attrs['mmacs']:.0f}",
        ]
        + [str(value) for value in space.decode_tokens(trial.params).values()]
        for trial in _list_pareto_front(study)
    ]
    return format_markdown_table(["model=", "Held-out AP", "ms", "MMACs", *space.choices], rows)


def write_report(study: Study, space: SearchSpace, output_directory: Path) -> None:
    if not (trials := study.get_trials(False, (TrialState.COMPLETE,))):
        return
    front, axis_labels = _list_pareto_front(study), ("Latency, ms", "AP on held-out images")
    for trial in front:  # a worker on another machine may have trained it
        write_file(output_directory / "model" / f"trial_{trial.number}.yaml", space.format_model_yaml(trial.params))
    write_file(output_directory / "pareto.md", format_pareto_front(study, space))
    with open_chart(output_directory / "pareto.png", f"{len(trials)} candidates", axis_labels) as axes:
        axes.plot(*zip(*(trial.values[::-1] for trial in trials), strict=True), ".", color="0.6", label="trained")
        axes.step(*zip(*(trial.values[::-1] for trial in front), strict=True), "o-", where="post", label="best")
        for trial in front:
            axes.annotate(str(trial.number), trial.values[::-1], (-4, 5), textcoords="offset points", ha="right")
        for trial in trials:
            if trial.params == space.start_tokens:
                axes.plot(*trial.values[::-1], "*", markersize=14, color="C3", label="start")
        axes.margins(0.1)
        axes.legend(loc="lower right")
