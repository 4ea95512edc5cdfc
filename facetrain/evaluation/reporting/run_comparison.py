"""The result of `compare`, and its tables."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from facetrain.core.errors import FacetrainError
from facetrain.evaluation.reporting import tables

TABLE_FORMATS = ("markdown", "csv", "latex")


class Difference(NamedTuple):
    """A mean minus that of the first row, with its 95% confidence interval."""

    value: float
    low: float
    high: float
    is_significant: bool  # the interval excludes zero, and both rows have several seeds


@dataclass(frozen=True)
class ComparisonRow:
    """Runs that differ only in their seed. The dictionaries are by metric name."""

    name: str
    directories: list[Path]
    steps: int | None  # the mean
    means: dict[str, float]
    standard_deviations: dict[str, float]  # of the sample; empty for a single run
    differences: dict[str, Difference]

    @property
    def run_count(self) -> int:
        return len(self.directories)


@dataclass(frozen=True)
class Comparison:
    """Results on one set of images. `rows[0]` is the baseline."""

    benchmark: str
    image_count: int
    rows: list[ComparisonRow]
    notes: list[str]

    @property
    def metric_names(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row.means))

    @property
    def caption_lines(self) -> list[str]:
        lines = [f"{self.benchmark}, {self.image_count} images.", *self.notes]
        if any(row.run_count > 1 for row in self.rows):
            lines.append("Values are the mean and the standard deviation over seeds.")
        if any(row.differences for row in self.rows):
            lines.append(
                "Each AP has its difference from the first row and a 95% interval over images and seeds; * marks an "
                "interval that excludes zero. A row of one run has unknown seed variance, so its differences get no *."
            )
        return lines

    def format_table(self, table_format: str = "markdown") -> str:
        """Return the table as "markdown", "csv" or "latex". CSV has no caption."""
        if table_format not in TABLE_FORMATS:
            raise FacetrainError(f"the format must be one of {', '.join(TABLE_FORMATS)}, got {table_format!r}")
        return {"markdown": _format_markdown, "csv": _format_csv, "latex": _format_latex}[table_format](self)

    def __str__(self) -> str:
        return self.format_table()

    _repr_markdown_ = __str__  # for notebooks

    def to_record(self) -> dict[str, Any]:
        """Return the content of `comparison.json`."""
        runs = [
            {
                "name": row.name,
                "folder": str(row.directories[0]),
                "directories": list(map(str, row.directories)),
                "steps": row.steps,
                "metrics": row.means,
                "standard_deviations": row.standard_deviations,
                "against_first": {
                    name: {"difference": value, "low": low, "high": high}
                    for name, (value, low, high, _) in row.differences.items()
                },
                "significant": [name for name, difference in row.differences.items() if difference.is_significant],
            }
            for row in self.rows
        ]
        return {"benchmark": self.benchmark, "images": self.image_count, "runs": runs, "notes": self.notes}


def _format_mean(row: ComparisonRow, name: str, separator: str) -> str:
    values = (values[name] for values in (row.means, row.standard_deviations) if name in values)
    return separator.join(f"{value:.4f}" for value in values) or "-"


def _format_difference(row: ComparisonRow, name: str, template: str, marker: str) -> str:
    if (difference := row.differences.get(name)) is None:
        return ""
    return template.format(*(f"{value:+.4f}" for value in difference[:3]), marker * difference.is_significant)


def _format_counts(row: ComparisonRow) -> list[str]:
    return [str(row.run_count), f"{row.steps:,}" if row.steps else "-"]


def _format_markdown(comparison: Comparison) -> str:
    names, template = comparison.metric_names, "  {} ({} to {}){}"
    rows = [
        [tables.escape_markdown(row.name), *_format_counts(row)]
        + [_format_mean(row, name, " ± ") + _format_difference(row, name, template, " *") for name in names]
        for row in comparison.rows
    ]
    table = tables.format_markdown_table(["Run", "Seeds", "Steps", *map(tables.escape_markdown, names)], rows)
    escaped = replace(comparison, notes=list(map(tables.escape_markdown, comparison.notes)))
    caption = (line.translate(tables.MARKDOWN_CELL_ESCAPES) for line in escaped.caption_lines)
    return "\n".join([table, *caption, ""])


def _format_csv(comparison: Comparison) -> str:
    names, suffixes = comparison.metric_names, ("mean", "std", "difference", "low", "high", "significant")
    rows: list[list[object]] = [[row.name, row.run_count, row.steps] for row in comparison.rows]
    for cells, row in zip(rows, comparison.rows, strict=True):
        for name in names:
            cells += [row.means.get(name), row.standard_deviations.get(name), *row.differences.get(name, [None] * 4)]
    header = ["run", "seeds", "steps", *(f"{name}_{suffix}" for name in names for suffix in suffixes)]
    return tables.format_csv_table(header, rows)


def _format_latex(comparison: Comparison) -> str:
    names, template, rows = comparison.metric_names, r"{{\scriptsize ${0}{3}$ $[{1}, {2}]$}}", []
    for row in comparison.rows:
        means = (_format_mean(row, name, r" $\pm$ ") for name in names)
        rows.append([tables.escape_latex(row.name), *_format_counts(row), *means])
        if row.differences:
            rows.append(["", "", "", *(_format_difference(row, name, template, "^{*}") for name in names)])
    comments = [r"Requires \usepackage{booktabs}.", *"\n".join(comparison.caption_lines).splitlines()]
    table = tables.format_latex_table(["Run", "Seeds", "Steps", *map(tables.escape_latex, names)], rows)
    return "".join(f"% {line}\n" for line in comments) + table
