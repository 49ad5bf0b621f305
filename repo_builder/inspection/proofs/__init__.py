"""Show that requests can be merged, padded or kept apart by sequence."""
