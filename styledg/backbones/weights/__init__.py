"""Fetching pretrained weights, and reading other trainers' files."""
