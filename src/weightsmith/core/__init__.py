"""What everything else stands on: lazy tensors, checkpoints, adapters, byte sources and the writer."""
