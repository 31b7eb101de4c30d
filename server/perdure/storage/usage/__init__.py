"""What model calls have cost, and what replies have scored, as read from the logs."""
