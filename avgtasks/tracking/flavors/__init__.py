"""Writing a result as an MLflow model folder, and loading one through its own flavor."""
