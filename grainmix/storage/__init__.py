"""Listing, byte ranges, retries, the cache, threads and worker processes."""
