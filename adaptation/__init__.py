"""The test-time work that outgrows adapt.py."""
