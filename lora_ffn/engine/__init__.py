"""Examples to log-probabilities and gradients."""
