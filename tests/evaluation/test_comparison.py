"""`compare`: grouping by seed, confidence intervals and table formats."""

import csv
import io
import json
import shutil
from pathlib import Path
from statistics import mean, stdev

import numpy as np
import pytest
import yaml
from markdown_it import MarkdownIt
from scipy.stats import ttest_ind

import facetrain
from facetrain import FacetrainError
from facetrain.core.file_io import write_file
from facetrain.evaluation.benchmarks.registry import open_benchmark
from facetrain.evaluation.metrics.bootstrap import Matches, write_matches
from facetrain.evaluation.metrics.intervals import compute_difference_interval
from facetrain.evaluation.predictions import Predictions
from facetrain.evaluation.reporting.run_comparison import Comparison, ComparisonRow, Difference

IMAGE_COUNT = 200
STORED_CONFIG = yaml.safe_load(
    (Path(__file__).parents[1] / "compatibility/fixtures/0.3.1/hog_svm/config.yaml").read_text()
)


@pytest.fixture(autouse=True)
def reduce_resample_count(monkeypatch):
    monkeypatch.setattr(Matches.resample_deviations, "__defaults__", (100,))


def write_run(directory, ap, seed=0, name="a", face_count=1):
    """Write a run that detects the face of the first `ap * IMAGE_COUNT` images, with no false positive."""
    count = round(ap * IMAGE_COUNT)
    matches = Matches(np.arange(count), np.zeros(count), np.ones(count, bool), np.full(IMAGE_COUNT, face_count))
    write_matches(Path(directory, "matches.npz"), {"ap50": matches}, list(map(str, range(IMAGE_COUNT))))
    protocol = {"benchmark": "Test", "weights": f"{directory}/model.onnx", "origin": {"seed": seed}}
    record = {"ap50": ap, "images": IMAGE_COUNT, "protocol": protocol, "training": {"steps": 100 + seed}}
    write_file(Path(directory, "metrics.json"), json.dumps(record))
    config = STORED_CONFIG | {"name": name, "seed": seed, "run_dir": str(directory)}
    write_file(Path(directory, "config.yaml"), json.dumps(config))
    return Path(directory)


def test_weighted_ap_equals_the_ap_of_the_resampled_images(golden, mini):
    benchmark = open_benchmark("widerface", mini, False)
    predictions = benchmark.read_predictions(golden / "wider/yunet_n")
    indices = [*range(100), *np.random.default_rng(0).integers(0, 30, 200).tolist()]
    score = benchmark.score(predictions)
    resampled_score = benchmark.score(Predictions([predictions.rows[index] for index in indices]), indices)
    for name in ("easy", "medium", "hard"):
        actual = score.matches[name].compute_ap(np.array([np.ones(100), np.bincount(indices)]))
        assert actual == pytest.approx([score.metrics[name], resampled_score.metrics[name]], abs=1e-9)


def test_interval_without_image_variance_is_welchs():
    baseline, values = [0.70, 0.72, 0.69], [0.75, 0.71, 0.78, 0.74]
    expected = ttest_ind(values, baseline, equal_var=False).confidence_interval()
    assert compute_difference_interval(baseline, values, np.zeros(9)) == pytest.approx(tuple(expected))


def test_interval_over_images_has_its_nominal_coverage():
    rng, covered_count = np.random.default_rng(0), 0
    for _ in range(60):
        pair = [  # two detectors of equal accuracy
            Matches.from_scores(np.arange(150), rng.random(150), rng.random(150) < 0.7, np.ones(150, int)) for _ in "ab"
        ]
        aps = (matches.compute_ap(np.ones((1, 150))) for matches in pair)
        low, high = compute_difference_interval(*aps, pair[1].resample_deviations() - pair[0].resample_deviations())
        covered_count += low <= 0 <= high
    assert 51 <= covered_count < 60


def test_seeds_share_a_row_and_their_variance_decides_significance(command):
    aps = {"base": [0.5, 0.51, 0.49], "noisy": [0.8, 0.45, 0.7], "better": [0.65, 0.66, 0.64], "single": [0.8]}
    jobs = [(name, seed, ap) for name, values in aps.items() for seed, ap in enumerate(values)]
    for index, (name, seed, ap) in enumerate(jobs, 7):  # 10 sorts after 9
        write_run(f"sweep/{index}_model={name},seed={seed}", ap, seed, name)
    printed = command("compare", "sweep", "--output", "out").out
    base, noisy, better, single = rows = facetrain.compare_runs("sweep").rows
    assert [row.name for row in rows[:3]] == [f"sweep/model={name}" for name in ("base", "noisy", "better")]
    assert [(row.run_count, row.steps) for row in rows] == [(3, 101), (3, 101), (3, 101), (1, 100)]
    assert (noisy.means, noisy.standard_deviations) == tuple(
        {"ap50": pytest.approx(function(aps["noisy"]))} for function in (mean, stdev)
    )
    assert noisy.differences["ap50"].value == pytest.approx(0.15) == better.differences["ap50"].value
    assert noisy.differences["ap50"].low < 0 < better.differences["ap50"].low and not base.differences
    assert single.differences["ap50"].low > 0
    assert [" * " in line for line in printed.splitlines()[2:6]] == [False, False, True, False]
    assert "0.5000 ± 0.0100" in printed
    stored_rows = json.loads(Path("out/comparison.json").read_text())["runs"]
    assert [row["significant"] for row in stored_rows] == [[], [], ["ap50"], []]


def test_eval_outputs_are_grouped_by_the_config_of_their_weights():
    for seed, ap in enumerate([0.5, 0.6]):
        shutil.copytree(write_run(f"run{seed}", ap, seed), f"eval{seed}", ignore=shutil.ignore_patterns("*.yaml"))
    rows = facetrain.compare_runs(["eval0", "eval1", "run0"]).rows
    assert [(row.run_count, row.means["ap50"]) for row in rows] == [(2, 0.55), (1, 0.5)]  # a seed counts once
    shutil.rmtree("run1")
    assert len(facetrain.compare_runs(["eval0", "eval1"]).rows) == 2


def test_identical_results_have_a_zero_interval():
    assert facetrain.compare_runs([write_run("a", 0.5)] * 2).rows[1].differences == {"ap50": (0, 0, 0, False)}


def test_incomparable_or_unscored_directory_is_rejected():
    with pytest.raises(FacetrainError, match="different images or labels"):
        facetrain.compare_runs([write_run("a", 0.5), write_run("b", 0.5, face_count=2)])
    with pytest.raises(FacetrainError, match=r"absent holds no metrics\.json"):
        facetrain.compare_runs(["a", "absent"])


def create_comparison(names):
    differences = {"ap50": Difference(-0.1, -0.15, -0.05, True)}
    rows = [ComparisonRow(name, [Path()] * 2, 1000, {"ap50": 0.5}, {"ap50": 0.01}, differences) for name in names]
    return Comparison("Test", 9, rows, ["first line\nsecond line"])


def test_names_stay_text_in_markdown():
    names = ["a|b", "*a* _b_ `c` ~~d~~", "<b>&amp;", "[a](b)", r"a\|b\\", "snake_case"]
    tokens = MarkdownIt("js-default", {"html": True}).parse(create_comparison(names).format_table("markdown"))
    cells = [token.children for token in tokens if token.type == "inline"][4:-1:4]
    assert [[(child.type, child.content) for child in cell] for cell in cells] == [[("text", name)] for name in names]


def test_names_stay_text_in_csv_and_numbers_stay_numbers():
    rows = list(csv.DictReader(io.StringIO(create_comparison(["=1+1", "@a", 'a,"b"\nc']).format_table("csv"))))
    assert [row.pop("run") for row in rows] == ["'=1+1", "'@a", 'a,"b"\nc']
    assert rows[0] == {"seeds": "2", "steps": "1000"} | {
        "ap50_mean": "0.5",
        "ap50_std": "0.01",
        "ap50_difference": "-0.1",
        "ap50_low": "-0.15",
        "ap50_high": "-0.05",
        "ap50_significant": "True",
    }


def test_names_stay_text_in_latex():
    lines = create_comparison([r"[a]_b&\input{c}--5%#$~^"]).format_table("latex").splitlines()
    assert [line for line in lines if not line.startswith("% ")] == [
        r"\begin{tabular}{lccc}",
        r"\toprule",
        r"Run & Seeds & Steps & ap50 \\",
        r"\midrule",
        r"{[}a{]}\_b\&\textbackslash{}input\{c\}-{}-5\%\#\$\textasciitilde{}\textasciicircum{}"
        r" & 2 & 1,000 & 0.5000 $\pm$ 0.0100 \\",
        r" &  &  & {\scriptsize $-0.1000^{*}$ $[-0.1500, -0.0500]$} \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


def test_csv_is_the_only_standard_output(command):
    printed = command("compare", write_run("a", 0.5), "--format", "csv", "--output", "out")
    assert printed.out.splitlines()[1:] == ["a,1,100,0.5,,,,,"] and "200 images" in printed.err
