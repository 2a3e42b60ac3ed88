"""Files to conversations, to token ids and labels, to prefix trees."""
