"""The evaluators that are no function of the user's: a command, and lm-evaluation-harness."""
