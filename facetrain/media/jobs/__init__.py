"""Running a detector over files and directories."""
