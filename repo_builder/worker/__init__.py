"""The process in which all of the user's code runs."""
