"""Arrays in, arrays out: no paths and no settings objects."""
