"""The websocket over which OpenPI clients ask a DROID policy for actions."""
