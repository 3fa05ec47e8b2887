"""autoq's own C code: the libraries built from the folder `c`, the jobs that they run, and the kernel on them."""
