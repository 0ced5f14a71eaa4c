"""The public APIs: HTTP and gRPC, over one validated request and one stream of events."""
