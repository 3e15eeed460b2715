"""Sets up boto3 for AWS and for other S3 stores, and signs links that work on both."""

import os
import re
import threading
import time
from typing import TYPE_CHECKING, Any

import boto3
from botocore.config import Config

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_AWS_ENDPOINT = re.compile(r"https://s3([.-][\w-]+)?\.amazonaws\.com")


class S3Clients:
    """The boto3 clients of one store. None connects until it is called.

    `transfers` moves files, and `quick` has a short timeout and does not retry.
    """

    def __init__(self, public_url: str | None) -> None:
        # EKS and ECS set AWS_REGION, which boto3 does not read.
        region = os.environ.get("AWS_DEFAULT_REGION") or os.environ.get("AWS_REGION") or None
        self._session, self._public_url = boto3.Session(region_name=region), public_url
        self._changing = threading.Lock()
        self._has_credentials = self._session.get_credentials() is not None
        self._make_clients()

    def find_credentials(self) -> None:
        """Look for credentials again if there were none, since a client keeps what it first got.

        A node's or a pod's source of them may start after this process.
        """
        if self._has_credentials:
            return
        with self._changing:
            if not self._has_credentials and self._session.get_credentials():
                self._make_clients()
                self._has_credentials = True

    def sign(
        self, bucket: str, key: str, seconds: int, save_as: str | None = None
    ) -> tuple[str, int]:
        """Return a link to an object, and the seconds for which it will really work."""
        if credentials := self._session.get_credentials():
            credentials.get_frozen_credentials()  # This renews those that are about to expire.
            # A link dies with the temporary credentials that signed it. boto3 has no public name
            # for their expiry.
            if expiry := getattr(credentials, "_expiry_time", None):
                seconds = max(1, min(seconds, int(expiry.timestamp() - time.time())))
        target = {"Bucket": bucket, "Key": key}
        if save_as:
            target["ResponseContentDisposition"] = f'attachment; filename="{save_as}"'
        return self._signer.generate_presigned_url("get_object", target, ExpiresIn=seconds), seconds

    def _make_clients(self) -> None:
        self.transfers = self._client(read_timeout=30, tries=2)
        self.quick = self._client()
        self._signer = self._new_signer(self.quick.meta.region_name)
        self.quick.meta.events.register("after-call.s3", self._follow_redirect)

    def _follow_redirect(self, context: dict[str, Any], **_: Any) -> None:
        """Sign for the region to which a call was redirected, since a link must name it at once."""
        region = context.get("signing", {}).get("region")
        with self._changing:
            if region and region != self._signer.meta.region_name:
                self._signer = self._new_signer(region)

    def _new_signer(self, region: str) -> "S3Client":
        # A signature covers the host, so it must be made for the one that clients dial.
        if self._public_url:
            return self._client(region=region, endpoint=self._public_url)
        # Without this style, boto3 signs for AWS's global host, which newer regions reject.
        on_aws = _AWS_ENDPOINT.fullmatch(self.quick.meta.endpoint_url)
        return self._client(region=region, s3={"addressing_style": "virtual"} if on_aws else None)

    def _client(
        self,
        *,
        region: str | None = None,
        endpoint: str | None = None,
        read_timeout: int = 3,
        tries: int = 1,
        s3: Any = None,
    ) -> "S3Client":
        config = Config(
            signature_version="s3v4",
            connect_timeout=3,
            read_timeout=read_timeout,
            retries={"mode": "standard", "total_max_attempts": tries},
            # By default boto3 sends a checksum as an HTTP trailer, which GCS and others reject.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            s3=s3,
        )
        return self._session.client("s3", region_name=region, endpoint_url=endpoint, config=config)
