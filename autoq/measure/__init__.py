"""Latency, metrics, distortion and paired bounds."""
