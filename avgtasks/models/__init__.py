"""Building, loading, scoring, exporting and comparing models. None of it needs MLflow."""
