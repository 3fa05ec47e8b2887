"""The C jobs of the operations on integers and booleans."""
