"""Functions that score replies: the built-in ones, finding a user's, calling them, and sampling what they score."""
