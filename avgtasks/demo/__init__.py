"""The demo: `digits.py` and `recipe.yaml` are copied out for the user to keep and change."""
