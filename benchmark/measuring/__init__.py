"""What measures the project against peers and devices. It is not installed."""
