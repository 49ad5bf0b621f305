"""What a model can be given as."""
