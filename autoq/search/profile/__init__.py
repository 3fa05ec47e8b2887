"""What each choice of each layer costs and harms."""
