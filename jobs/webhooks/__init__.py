"""Webhooks: the outbox table, signatures and the sender."""
