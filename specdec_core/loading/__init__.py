"""From settings to a runner: plan, fit, load and self-test."""
