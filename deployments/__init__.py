"""The Ray Serve deployments, the APIs and the command line. Only `deployments.app:build` is public."""
