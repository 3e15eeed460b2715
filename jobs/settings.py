"""The `REELQ_*` environment variables of the API and the workers."""

import re
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from pydantic import DirectoryPath, Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from ..spec.errors import CannotServe

DATABASE_TIMEOUT_SECONDS = 10


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="REELQ_",
        env_ignore_empty=True,
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
    )

    data_dir: Path = Path(".reelq")
    """Holds the database and the clips where no URL names another place."""
    database_url: str | None = Field(None, repr=False)
    """`postgresql://user:password@host/name`; SQLite in the data folder if unset."""
    database_timeout_seconds: float = Field(DATABASE_TIMEOUT_SECONDS, ge=0.1, le=86400)
    """How long to wait for the database's answer to one statement."""
    redis_url: str | None = Field(None, repr=False)
    """`redis://host:6379/0`; wake-ups stay inside the process if unset."""
    storage_url: str | None = None
    """`s3://bucket/prefix` or a folder; `clips` in the data folder if unset."""
    public_url: str | None = None
    """The API's address as clients see it."""
    storage_public_url: str | None = None
    """The S3 endpoint as clients see it."""
    url_seconds: int = Field(3600, ge=1, le=7 * 86400)
    """How long an `output.url` plays."""
    lease_seconds: float = Field(30, ge=0.5, le=86400)
    """How long a silent worker keeps its jobs."""
    max_attempts: int = Field(3, ge=1, le=100)
    """How often a job may fail, or lose its worker, before it ends as failed."""
    retry_seconds: float = Field(2, ge=0, le=3600)
    """The wait before a second attempt. It doubles with each further one."""
    grace_seconds: float = Field(25, ge=0, le=86400)
    """How long a worker may go on after SIGTERM."""
    checkpoint_seconds: float = Field(30, ge=0, le=1e9)
    """How long a job runs on its GPUs between two saves of its state; 0 saves after every step."""
    bulk_share: float = Field(0.1, ge=0, le=0.9)
    """The least share of a pool's GPU time that waiting `bulk` jobs get."""
    min_free_disk_mb: int = Field(500, ge=0)
    """A worker with less room for temporary files stops claiming."""
    retention_days: float | None = Field(None, gt=0, le=36500)
    """Delete jobs and their clips this long after they end; never if unset."""
    max_upload_mb: float = Field(500, gt=0, le=4000)
    """The largest image or video that the API takes."""
    upload_hours: float = Field(24, gt=0, le=876000)
    """How long an upload that no job names is kept."""
    allowed_local_media_path: DirectoryPath | None = None
    """The folder whose files a request to `/v1` may name."""
    node_price: float | None = Field(None, ge=0, le=1e12)
    """What the GPUs of one worker cost an hour, for the costs in `/admin/stats`."""
    log_format: Literal["text", "json"] = "text"
    webhook_allow: str = ""
    """Private hosts and networks that webhooks may reach, separated by commas."""
    cors_origins: str = ""
    """The origins whose pages may call the API, separated by commas, or `*` for all."""
    admin_key: SecretStr | None = None
    """An admin key to create when the API starts."""
    llm_url: str | None = Field(None, repr=False)
    """An OpenAI-compatible endpoint that upsamples prompts, such as `http://host:8000/v1`."""
    llm_model: str | None = None
    llm_key: SecretStr | None = None
    llm_concurrency: int = Field(4, ge=1, le=64)
    """How many prompts each API process has the endpoint work on at a time."""
    llm_timeout_seconds: float = Field(300, ge=0.1, le=86400)
    """How long to wait for one answer, before asking again."""
    upsample_template: Path | None = None
    """A file with your own instructions for upsampling. Only the API needs to have it."""

    @property
    def sqlite_path(self) -> Path:
        return self.data_dir.resolve() / "reelq.db"

    @property
    def max_upload_bytes(self) -> int:
        return round(self.max_upload_mb * 10**6)

    @field_validator("cors_origins")
    @classmethod
    def _are_origins(cls, text: str) -> str:
        """Check the origins, and spell them as a browser does, since they are compared as text."""
        origins = []
        for entry in text.lower().replace(",", " ").split():
            origin = entry.rstrip("/")
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*?#@]+", origin):
                raise ValueError(
                    "should list origins like https://app.example.com, with no path, or *"
                )
            if origin.startswith("http:"):
                origin = origin.removesuffix(":80")
            elif origin.startswith("https:"):
                origin = origin.removesuffix(":443")
            origins.append(origin)
        return " ".join(origins)

    @field_validator("database_url")
    @classmethod
    def _known_database(cls, url: str | None) -> str | None:
        if url is None or url.startswith("sqlite:///"):
            return url
        scheme, _, rest = url.partition("://")
        if scheme not in ("postgres", "postgresql", "postgresql+psycopg"):
            raise ValueError("should look like postgresql://user:password@host/name")
        return f"postgresql+psycopg://{rest}"

    @field_validator("redis_url")
    @classmethod
    def _is_redis(cls, url: str | None) -> str | None:
        if url and not url.startswith(("redis://", "rediss://", "redis+socket://")):
            raise ValueError("should look like redis://host:6379/0")
        return url

    @field_validator("storage_url")
    @classmethod
    def _known_store(cls, url: str | None) -> str | None:
        if url and "://" in url:
            parts = urlsplit(url)
            is_bucket = parts.scheme == "s3" and parts.netloc
            if not is_bucket and parts.scheme != "file":
                raise ValueError("should be s3://bucket/prefix or a folder")
        return url

    @field_validator("public_url", "storage_public_url", "llm_url")
    @classmethod
    def _is_http(cls, url: str | None) -> str | None:
        if not url:
            return url
        if not url.startswith(("http://", "https://")):
            raise ValueError("should start with http:// or https://")
        return url.rstrip("/")


def load_settings(**overrides: Any) -> Settings:
    """Read the settings from the environment. Overrides that are not None take precedence."""
    try:
        return Settings(**{name: value for name, value in overrides.items() if value is not None})
    except ValidationError as error:
        # Values stay out of the message, since URLs hold passwords.
        problems = [
            f"REELQ_{str(problem['loc'][0]).upper()} "
            + problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
            for problem in error.errors()
        ]
        raise CannotServe("; ".join(problems)) from None
