"""Pair what a source offers with the backends that take it, then make and check each candidate."""
