"""Candidates, and strategies for choosing among them. Scores come from a callback."""
