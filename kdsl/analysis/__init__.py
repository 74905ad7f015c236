"""Questions about equations. An analysis rewrites no kernel, and knows nothing of launches or tiles."""
