"""Sends a request twice, to warm the cache and to see that it did: `warmfront warm`."""
