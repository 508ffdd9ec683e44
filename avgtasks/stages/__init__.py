"""The steps of the pipeline as plain functions over records. The tasks wrap these."""
