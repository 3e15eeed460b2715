"""Writes the service's log to stderr, as text for people or as JSON for a log collector."""

import json
import logging
import re
from datetime import UTC, datetime

# By convention, a message about a job begins with its id.
_ABOUT_A_JOB = re.compile(r"(job_[0-9a-f]{28}): ")


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message = record.getMessage()
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": message,
        }
        if about := _ABOUT_A_JOB.match(message):
            line |= {"message": message[about.end() :], "job_id": about[1]}
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def log_to_stderr() -> None:
    from ...jobs.settings import load_settings

    handler = logging.StreamHandler()
    text = logging.Formatter("%(asctime)s %(levelname)-7s %(message)s", "%F %T")
    handler.setFormatter(_JsonFormatter() if load_settings().log_format == "json" else text)
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("reelq").setLevel(logging.INFO)
