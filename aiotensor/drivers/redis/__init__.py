"""redis:// and rediss:// URLs. redis-py routes and writes; bulk replies are received in place."""
