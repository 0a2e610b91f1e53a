"""What every other part uses: versions of torch, the level, messages and containers."""
