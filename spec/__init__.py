"""Plain types and their rules. Nothing here touches a file, a socket or a GPU."""
