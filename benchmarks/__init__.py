"""The figures in docs/benchmarks.md. Run them on an otherwise idle machine: `make bench`."""
