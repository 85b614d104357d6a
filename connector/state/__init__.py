"""What Walferry keeps in its internal topics, as versioned JSON. schemas/ has the JSON Schemas of these models."""
