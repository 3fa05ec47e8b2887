"""The metrics, and how each is computed from rows."""
