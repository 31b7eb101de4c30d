"""The gRPC server: `listener`, then `rpc`'s checks, then `services`. It may import `streaming` and below."""
