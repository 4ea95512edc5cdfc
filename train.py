"""The same as `facetrain train`."""

from facetrain.cli import run

if __name__ == "__main__":
    run("train")
