"""`serve`: the OpenAI API over the sampler."""
