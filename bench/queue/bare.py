"""The baseline for `rates.py`: FastAPI routes that do only one insert or one select."""

import os
import sys
from typing import Any

import sqlalchemy as sa
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel

_INSERT = sa.text("INSERT INTO bare (prompt) VALUES (:prompt) RETURNING id")
_SELECT = sa.text("SELECT id, prompt FROM bare WHERE id = :id")


class _Body(BaseModel):
    prompt: str


def _app(database_url: str) -> FastAPI:
    app = FastAPI()
    engine = sa.create_engine(database_url, isolation_level="AUTOCOMMIT", pool_size=15)
    with engine.connect() as connection:
        connection.exec_driver_sql("CREATE TABLE bare (id bigserial PRIMARY KEY, prompt text)")

    @app.post("/jobs", status_code=202)
    def submit(body: _Body) -> dict[str, Any]:
        with engine.connect() as connection:
            return {"id": connection.scalar(_INSERT, {"prompt": body.prompt})}

    @app.get("/jobs/{id}")
    def poll(id: int) -> dict[str, Any]:
        with engine.connect() as connection:
            return connection.execute(_SELECT, {"id": id}).one()._asdict()

    return app


if __name__ == "__main__":
    uvicorn.run(_app(os.environ["REELQ_DATABASE_URL"]), port=int(sys.argv[-1]), log_level="warning")
