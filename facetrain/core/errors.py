"""The exception for user errors, and checks for optional dependencies."""

from importlib.util import find_spec


class FacetrainError(Exception):
    """An error that the user can correct. The message is one line that names the file or value, and the remedy."""

    status = 1  # the command's exit status


def get_first_line(error: BaseException) -> str:
    """Return the first line of `error`'s message, or else the name of its type."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def require_full_install(purpose: str) -> None:
    """Raise `FacetrainError` in `facetrain-inference`. Call it before a lazy import of torch, Lightning or Hydra.

    `purpose` is the subject of the message, as in `require_full_install(f"loading {path}")`.
    """
    if find_spec("facetrain.configs") is None:  # present in a checkout and in the full wheel only
        raise FacetrainError(
            f"{purpose} needs the full facetrain package, and this is facetrain-inference; "
            "in a clone, run: pip uninstall -y facetrain-inference && pip install ."
        )


def require_module(name: str, purpose: str, distribution: str | None = None) -> None:
    """Raise `FacetrainError` unless the optional module `name` is installed. `distribution` defaults to `name`."""
    if find_spec(name) is None:
        raise FacetrainError(
            f"{purpose} needs the {distribution or name} package; run: pip install {distribution or name}"
        )
