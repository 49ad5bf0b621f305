"""Load the model file, flatten its calls, make probes, and record what the native model answers."""
