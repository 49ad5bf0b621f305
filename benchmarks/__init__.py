"""The figures in docs/speed.md. Run them on an otherwise idle machine: `make bench`."""
