"""Tensor functions with hand-written gradients: frozen products, projections, the FFN, the head and norms."""
