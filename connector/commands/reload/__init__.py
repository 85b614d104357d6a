"""Takes a changed config into use while `walferry run` goes on."""
