"""Measure a sensor from repeated captures: its levels, its noise and its defective pixels."""
