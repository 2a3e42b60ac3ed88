"""Use an adapter: generate, score, merge and export."""
