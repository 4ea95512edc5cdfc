"""The label formats of users' own data sets."""
