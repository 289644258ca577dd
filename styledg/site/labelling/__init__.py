"""The page on which a person labels a site: its session, its server and its static files."""
