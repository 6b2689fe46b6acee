"""Between the weight layouts of PyTorch and of Rust's Burn."""
