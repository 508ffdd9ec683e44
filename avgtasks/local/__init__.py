"""Averaging and inspecting files, with neither MLflow nor Prefect."""
