"""Resolve paths, manifests and file names into frame records."""
