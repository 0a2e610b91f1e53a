"""doctor, explain, and the report on overflows."""
