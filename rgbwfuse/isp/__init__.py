"""The challenge's image signal processor."""
