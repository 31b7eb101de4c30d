"""What the daemon reads and keeps beside the log. It may import `search` and below."""
