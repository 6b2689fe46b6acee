"""PyTorch files in every container, read without importing or running anything that they name."""
