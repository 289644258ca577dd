"""The work behind segment.py."""

from plumbing import renamed

__getattr__ = renamed.former_names(__name__)
