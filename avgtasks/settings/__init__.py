"""What flags, keywords and recipes all become, checked once."""
