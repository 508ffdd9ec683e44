"""The merge methods, a file for each. A method says what each input is multiplied by."""
