"""`compare`: train variants of one run, and recommend one."""
