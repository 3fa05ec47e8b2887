"""Runs whole modules faster than layer by layer."""
