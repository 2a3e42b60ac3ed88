"""Files, folders, hub data sets and Python tables to rows, with every value as it was written."""
