"""The work behind each command. `autoq.cli` imports one only when it is run."""
