"""The same as `facetrain search`."""

from facetrain.cli import run

if __name__ == "__main__":
    run("search")
