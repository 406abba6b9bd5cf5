"""The files that each model library expects to find in a folder."""
