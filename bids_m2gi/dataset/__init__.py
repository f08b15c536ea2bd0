"""All that knows about files: finding, naming, reading and writing."""
