"""`params`: each strategy's parameters and memory."""
