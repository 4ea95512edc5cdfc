"""The same as `facetrain detect`."""

from facetrain.cli import run

if __name__ == "__main__":
    run("detect")
