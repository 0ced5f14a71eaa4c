"""What every API shares: access, limits, errors and streaming."""
