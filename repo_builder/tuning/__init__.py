"""Measurement and search."""
