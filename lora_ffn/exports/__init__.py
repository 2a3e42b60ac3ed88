"""`merge` and `export`: a run for other programs."""
