"""Tables, previews, plots and HTML."""
