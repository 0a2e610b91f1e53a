"""What the supplied apex runs on, and has no name in apex for."""
