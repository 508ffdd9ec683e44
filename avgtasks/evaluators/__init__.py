"""Evaluators other than a function of the user's: a command, and lm-evaluation-harness."""
