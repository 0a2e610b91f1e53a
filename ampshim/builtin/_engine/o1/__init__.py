"""How the built-in O1 casts a call."""
