"""Code that runs inside Triton's Python stub.

This folder is copied, under another name, beside each Python-backend model and into the embedded server's backends.
So its modules import each other relatively, and nothing else of repo_builder.
"""
