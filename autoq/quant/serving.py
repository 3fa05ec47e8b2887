"""Logged MLflow models of format 1 name this module as their loader."""

from autoq.storage.serving import _load_pyfunc

__all__ = ["_load_pyfunc"]
