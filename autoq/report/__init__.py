"""What a run tells people: the result, plots, the terminal and MLflow."""
