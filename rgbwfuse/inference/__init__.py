"""Fusers: the methods that turn a noisy frame into a clean Bayer frame."""
