"""`data`: which tokens would be learned."""
