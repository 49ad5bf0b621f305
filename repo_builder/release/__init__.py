"""Promotion, and the releases that it leaves."""
