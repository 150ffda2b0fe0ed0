"""The site commands: drafting, showing, checking and probing a site's settings."""
