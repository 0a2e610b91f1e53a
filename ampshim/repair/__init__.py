"""The apex engine: what ampshim changes in real apex, one file to a kind. The table of patches lists it all."""
