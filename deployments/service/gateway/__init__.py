"""The gateway: routing, admission, failover and load shedding."""
