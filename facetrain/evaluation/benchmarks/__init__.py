"""One module per benchmark protocol."""
