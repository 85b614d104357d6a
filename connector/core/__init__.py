"""What to send, and when it is safe. Nothing here touches a socket, a file, a thread or a clock."""
