"""In a checkout, makes the top-level `configs/` importable under the name that it has in the wheel."""

from pathlib import Path

__path__ = [str(Path(__file__).resolve().parents[1] / "configs")]
