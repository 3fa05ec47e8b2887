"""A compiler of graphs into programs, and the native runtime that runs those."""
