"""The work behind retrieve.py."""
