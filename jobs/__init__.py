"""What the API and the workers share: the database, the store and the wake-ups between them."""
