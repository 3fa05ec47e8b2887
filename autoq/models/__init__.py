"""The user's model: its batches, its calls and its copies."""
