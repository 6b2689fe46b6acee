"""Containers: where the bytes of each tensor lie in a file."""
