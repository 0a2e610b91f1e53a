"""What is made of a run's results. Nothing here measures anything."""
