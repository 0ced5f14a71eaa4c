"""The gRPC stream between a target and a draft model, and the server at its far end."""
