"""The text and the pictures of a result's report and of a model's history."""
