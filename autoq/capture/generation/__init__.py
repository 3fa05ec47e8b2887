"""Runs transformers' `generate` as a loop in C, over the captured step of a fused model."""
