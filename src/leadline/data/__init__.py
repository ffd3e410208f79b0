"""From vendor files to a `Market`, through the cache. `reading.py` is the way in."""
