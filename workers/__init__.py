"""What a compute node needs. Runners import this package, so it stays light."""
