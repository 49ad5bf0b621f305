"""Configs, clients and servers."""
