"""What a person reads before trusting a result."""
