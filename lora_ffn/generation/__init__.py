"""`generate` and `chat`, and the sampler that every command shares."""
