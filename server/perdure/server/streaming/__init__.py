"""From commits to viewers, the inbox, other replicas and webhooks. It may import `sessions` and below."""
