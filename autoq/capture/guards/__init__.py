"""Finds all that a module's Python code reads while it is captured, or refuses the capture. See docs/capture.md."""
