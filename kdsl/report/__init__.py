"""One HTML page of what the store knows about a package. Only `page` and `plots` need matplotlib."""
