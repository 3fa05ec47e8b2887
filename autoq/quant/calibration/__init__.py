"""Watches the float model run, and settles the ranges that codes will cover."""
