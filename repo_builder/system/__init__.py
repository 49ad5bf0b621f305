"""Files, processes and clocks. Nothing here knows what a model is."""
