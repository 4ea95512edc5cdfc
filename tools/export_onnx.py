"""The same as `facetrain export`."""

from facetrain.cli import run

if __name__ == "__main__":
    run("export")
