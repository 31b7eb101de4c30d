"""The gRPC server: its port, the one door that every call comes through, and the services."""
