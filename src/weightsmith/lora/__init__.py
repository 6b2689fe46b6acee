"""LoRAs and their relatives: one model of an update, the dialects that spell it, and what can be done with it."""
