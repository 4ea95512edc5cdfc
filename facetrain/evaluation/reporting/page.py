"""The HTML report: one file with no script and no external resource."""

import base64
from pathlib import Path
from typing import Any

from facetrain.core.file_io import write_file
from facetrain.evaluation.evaluator import EvaluationResult
from facetrain.evaluation.reporting.error_analysis import ErrorAnalysis
from facetrain.evaluation.reporting.gallery import render_false_positives, render_missed_faces
from facetrain.storage.run_directory import RunDirectory

REPORT_NAME = "report.html"
LISTED_PRECISIONS = (0.8, 0.9, 0.95, 0.99)


def recommend_threshold(analysis: ErrorAnalysis, precision: float) -> str:
    if (point := analysis.find_precision_point(precision)) is None:
        return f"No threshold reaches a precision of {precision:g}."
    return (
        f"For a precision of {precision:g}, use a threshold of {point.threshold:g}. Recall is then {point.recall:.3f}."
    )


def write_report(
    directory: Path, result: EvaluationResult, analysis: ErrorAnalysis, precision: float, record: dict[str, Any]
) -> None:
    """Write the report into `directory`, after `result.save`. `record` is the content of `metrics.json`."""
    import jinja2

    threshold, precisions = record["recall_threshold"], sorted({*LISTED_PRECISIONS, precision})
    points = {f"precision {value:g}": analysis.find_precision_point(value) for value in precisions}
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    page = templates.get_template("page.html").render(
        result=result,
        record=record,
        recommendation=recommend_threshold(analysis, precision),
        curves=base64.b64encode(RunDirectory(directory).curve_plot.read_bytes()).decode(),
        points=points | {"the best F1": analysis.find_best_f1_point()},
        face_count=len(analysis.faces.scores),
        missed_faces=render_missed_faces(analysis, threshold),
        false_positives=render_false_positives(analysis, threshold),
    )
    write_file(directory / REPORT_NAME, page)
