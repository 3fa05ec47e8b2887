"""What is particular to models of sentence-transformers."""
