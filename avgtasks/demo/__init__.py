"""The demo copies `digits.py` and `recipe.yaml` to a folder where the user may change them."""
