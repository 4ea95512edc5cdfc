import pytest


@pytest.fixture
def skip_plots(monkeypatch):
    """Write an empty `curves.png`. Rendering it dominates the time of a small evaluation."""
    monkeypatch.setattr("facetrain.evaluation.evaluator.plot_curves", lambda path, *_: path.touch())
