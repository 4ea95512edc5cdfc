"""The containers, geometry and file handling that everything else shares."""
