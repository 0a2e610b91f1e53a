"""The mechanisms that both engines use."""
