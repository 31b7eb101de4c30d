"""What the daemon reports of itself: logs, metrics and traces. It may import `api` and below."""
