"""Functions that score replies: the built-in ones, finding a user's, and calling them."""
