"""Building, scoring and comparing models."""
