"""Who may call the service, and which addresses the service may call."""
