"""Import the user's model, read its samples, and call it for the first time."""
