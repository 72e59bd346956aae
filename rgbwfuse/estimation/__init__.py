"""Estimate the noise, levels, CFA pattern and defective pixels of a frame from its pixels."""
