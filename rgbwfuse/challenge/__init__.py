"""Splits and phases of a challenge, built so that no published file reveals held-out ground truth."""
