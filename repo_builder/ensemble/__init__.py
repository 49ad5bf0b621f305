"""Pre- and post-processing, served around the model as a Triton ensemble."""
