"""From a command's arguments to its model and its rows."""
