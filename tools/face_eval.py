"""The same as `facetrain eval`."""

from facetrain.cli import run

if __name__ == "__main__":
    run("eval")
