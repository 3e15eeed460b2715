"""The dashboard: a page and its modules, which read the same routes as any other client."""

from .routes import router

__all__ = ["router"]
