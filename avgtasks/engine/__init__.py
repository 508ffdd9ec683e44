"""Validation, weighting and the one accumulation loop."""
