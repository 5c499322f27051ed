"""Small things that the engine and the plugins both need."""
