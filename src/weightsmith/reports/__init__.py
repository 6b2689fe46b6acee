"""What the reading commands find, as plain data."""
