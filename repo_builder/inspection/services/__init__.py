"""Inspect what is more than one network: an ensemble, a text generator, or a model in parts."""
