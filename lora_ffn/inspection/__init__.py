"""`inspect`: what the feed-forward blocks do."""
