"""The same as `facetrain benchmark`."""

from facetrain.cli import run

if __name__ == "__main__":
    run("benchmark")
