"""The table of predictions, and the page with its wording."""
