"""Unasked advice on settings that cannot work, and on overflows that last."""
