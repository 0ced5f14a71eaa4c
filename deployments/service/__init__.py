"""The Serve deployments and the coordinator, with leases, failover, placement, autoscaling and metrics."""
