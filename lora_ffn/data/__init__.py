"""Files to rows (read), to conversations (rows), to token ids and labels (chat), kept in a cached corpus."""
