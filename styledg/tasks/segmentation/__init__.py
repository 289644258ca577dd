"""Semantic segmentation, for segment.py."""
