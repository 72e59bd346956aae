"""Scoring, ranking and hosting."""
