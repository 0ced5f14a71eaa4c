"""`specdec profile`: time a matrix of settings through the service's HTTP API, and report what pays."""
