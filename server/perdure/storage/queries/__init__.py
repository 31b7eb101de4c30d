"""What the daemon reads and keeps beside the log. It may import `reads` and below."""
