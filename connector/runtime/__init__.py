"""A session of `walferry run`: its connections, its start, and its loop. All parts are put together here."""
