"""Steps that turn a checkpoint into another without reading its weights."""
