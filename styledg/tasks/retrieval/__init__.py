"""Instance retrieval, for retrieve.py."""
