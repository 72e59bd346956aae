"""The challenge's metrics, one to a file."""
