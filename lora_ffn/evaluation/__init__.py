"""`eval`: scores with confidence intervals."""
