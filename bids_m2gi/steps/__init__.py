"""What a job does: read, call science, write."""
