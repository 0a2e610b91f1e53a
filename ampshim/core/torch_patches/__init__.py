"""Changes to torch's plumbing, and the table of all that ampshim patches."""
