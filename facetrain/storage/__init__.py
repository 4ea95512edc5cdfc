"""What facetrain stores: model specs, run directories, the model zoo, and their migrations."""
