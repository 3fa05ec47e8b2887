"""The typed graph that capture records and the passes rewrite."""
