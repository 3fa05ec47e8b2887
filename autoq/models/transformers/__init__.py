"""What is particular to models of transformers."""
