"""The report's benchmark table and operator profiles, measured with no server."""
