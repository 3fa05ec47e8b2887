"""The models and data files that a config names."""
