"""Examples to summed loss and gradients."""
