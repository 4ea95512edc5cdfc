"""Architecture search on Optuna."""
