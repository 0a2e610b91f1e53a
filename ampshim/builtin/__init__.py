"""The supplied apex, laid out under apex's names."""
