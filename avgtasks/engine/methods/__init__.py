"""The merge methods, a file for each. Its `formula` says what happens to one weight's elements."""
