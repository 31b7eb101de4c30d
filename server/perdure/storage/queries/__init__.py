"""What the daemon reads and keeps beside the log."""
