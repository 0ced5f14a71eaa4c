"""The Serve deployments and the coordinator, with feeds, leases, failover, placement, autoscaling and metrics."""
