"""Find, start and stop a Triton: embedded, local or in a container."""
