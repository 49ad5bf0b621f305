"""Make inputs beyond the samples, and record what the native model answers to each."""
