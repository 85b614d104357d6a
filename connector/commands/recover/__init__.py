"""`walferry recover`: begins a new epoch where the stream cannot go on."""
