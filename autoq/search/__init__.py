"""The space, the per-layer profile, the trial loop and the verdict."""
