"""Merging: how the tensors of several models meet, and the methods that combine them."""
