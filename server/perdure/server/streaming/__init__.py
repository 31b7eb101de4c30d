"""From commits to whoever watches: viewers, the inbox, other replicas and webhooks."""
