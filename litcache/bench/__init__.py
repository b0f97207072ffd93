"""What each cache costs, for `litcache bench`."""
