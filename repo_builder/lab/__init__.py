"""The build's own Triton, and the checks that candidates pass on it."""
