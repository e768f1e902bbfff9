"""Finding, reading and decoding records."""
