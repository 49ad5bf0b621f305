"""The wire: a client, its credentials, and the text of a config."""
