"""The exported engine: a folder with a model's programs and the runtime that runs them, which needs no torch."""
