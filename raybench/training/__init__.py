"""The reference loop, lanes and devices. Runs where Ray is not installed."""
