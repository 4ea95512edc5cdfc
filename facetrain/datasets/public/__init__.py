"""Public data sets and their archives."""
