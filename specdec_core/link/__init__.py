"""The gRPC stream between a target and a draft model."""
