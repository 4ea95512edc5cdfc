"""One module per exported file format."""
