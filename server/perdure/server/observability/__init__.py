"""What the daemon reports of itself: logs, metrics and traces."""
