"""From an optimized graph to a program: plain data that says what to run, in what order and in which memory."""
