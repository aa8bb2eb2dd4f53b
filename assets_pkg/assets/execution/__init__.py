"""What every asset and run shares: memoization by version, the run's resources, and Dagster's run history."""
