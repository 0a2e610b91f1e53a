"""`explain`: whether mixed precision speeds a step up, and if not, why."""
