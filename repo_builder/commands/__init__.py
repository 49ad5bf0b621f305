"""One file for each use case. Only here are the stages joined."""
