"""autoq's own C code."""
