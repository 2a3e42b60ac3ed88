"""Compare strategies, and measure what the feed-forward blocks do."""
