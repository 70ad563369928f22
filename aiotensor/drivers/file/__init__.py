"""drivers/file."""
