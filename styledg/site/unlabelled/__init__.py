"""Adapting to a site without labels."""
