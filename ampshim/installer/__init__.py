"""Installing and uninstalling: the settings, the choice of an engine, the status, and finding or supplying apex."""
