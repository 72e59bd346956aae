"""Devices, precision, scheduling, tiling and distribution."""
