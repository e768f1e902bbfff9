"""Converting other formats to sharded ArrayRecord."""
