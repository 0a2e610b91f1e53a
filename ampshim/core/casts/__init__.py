"""Casting a call: the policies, the wrappers that apply them, and the regions in which they change."""
