"""Opening and saving, and one function for each command that writes."""
