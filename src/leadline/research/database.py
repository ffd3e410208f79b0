"""A SQLite file or a PostgreSQL server, as the user named it.

The password is taken out of the URL at once, and goes only to the driver as it connects. No library that might log a
URL ever has it.
"""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import filelock
import sqlalchemy
from sqlalchemy.exc import SQLAlchemyError

from leadline.runtime.errors import LeadlineError

# A server that is silent, at first or later, is given up within seconds.
_PATIENCE = {"connect_timeout": 5, "keepalives_idle": 5, "keepalives_interval": 2, "tcp_user_timeout": 15_000}
_FORMS = "a file, sqlite:///FILE or postgresql://USER:PASSWORD@HOST:PORT/DATABASE"


@dataclass(frozen=True)
class Database:
    url: sqlalchemy.URL
    secrets: dict[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def named(cls, flag: str, given: object) -> "Database":
        text = os.fspath(given).strip() if isinstance(given, str | os.PathLike) else ""
        scheme, marked, rest = text.partition("://")
        if re.fullmatch(r"postgres(ql)?(\+psycopg2?)?", scheme) and marked:
            return cls._on_server(flag, rest)
        path = rest[1:] if scheme == "sqlite" and rest.startswith("/") else text
        if not path or re.search(r"(?i):/|password=|:.*@", path) or path == ":memory:":
            raise LeadlineError(f"{flag} takes {_FORMS}.")
        return cls.at(Path(path).expanduser())

    @classmethod
    def at(cls, file: Path) -> "Database":
        return cls(sqlalchemy.URL.create("sqlite", database=str(file.absolute())))

    @classmethod
    def _on_server(cls, flag: str, rest: str) -> "Database":
        in_query = r"(?i)(?<=[?&])((?:ssl)?password)=([^&]*)&?"
        secrets = {name.lower(): unquote(value) for name, value in re.findall(in_query, rest)}
        # The last @ ends the password, which people often leave unescaped.
        login, at, place = re.sub(in_query, "", rest).rpartition("@")
        if re.search(r"\?\w+=", login):
            raise LeadlineError(
                f"{flag}: it is unclear which part of the URL is the host. Write @ as %40, and ? as %3F."
            )
        user, _, password = login.partition(":")
        try:
            url = sqlalchemy.make_url(f"postgresql+psycopg://{user}{at}{place}")
            url.get_dialect()().create_connect_args(url)
        except (SQLAlchemyError, ValueError):
            raise LeadlineError(f"{flag}: cannot make sense of the URL. It takes {_FORMS}.") from None
        return cls(url, secrets | ({"password": unquote(password)} if password else {}))

    def __str__(self) -> str:
        return str(self.file or self.url.set(drivername="postgresql"))

    @property
    def file(self) -> Path | None:
        return Path(self.url.database or "") if self.url.drivername == "sqlite" else None

    @contextmanager
    def connected(self) -> Iterator[sqlalchemy.Engine]:
        """Within this, other libraries can connect by `url` too, and their database errors become plain ones."""

        def complete(dialect: Any, record: Any, arguments: Any, options: dict[str, Any]) -> None:
            if dialect.name == "postgresql" and (options.get("host"), options.get("dbname")) == own:
                options |= _PATIENCE | options | self.secrets

        options = self.url.get_dialect()().create_connect_args(self.url)[1]
        own, engine = (options.get("host"), options.get("dbname")), sqlalchemy.create_engine(self.url)
        sqlalchemy.event.listen(sqlalchemy.Engine, "do_connect", complete)
        try:
            if self.file:
                self.file.parent.mkdir(parents=True, exist_ok=True)
            with engine.connect() as connection:  # the libraries would try again for minutes
                sqlalchemy.inspect(connection).get_table_names()
            yield engine
        except Exception as error:
            if (cause := _database_error(error)) is None or isinstance(error, LeadlineError):
                raise
            reason = str(getattr(cause, "orig", None) or cause).strip().partition("\n")[0].rstrip(".")
            raise LeadlineError(f"Cannot use the database {self}: {reason}.") from None
        finally:
            sqlalchemy.event.remove(sqlalchemy.Engine, "do_connect", complete)
            engine.dispose()

    @contextmanager
    def claimed(self, engine: sqlalchemy.Engine, name: str, *, wait: bool) -> Iterator[bool]:
        """Whether this process is the only one to hold the name. The claim ends with the process."""
        digest = hashlib.sha256(name.encode()).digest()[:7]
        if self.file:
            lock = filelock.FileLock(self.file.with_name(f".{self.file.name}.{digest.hex()}.lock"))
            try:
                lock.acquire(blocking=wait)
            except filelock.Timeout:
                yield False
                return
            try:
                yield True
            finally:
                lock.release()
            return
        connection = engine.connect().execution_options(isolation_level="AUTOCOMMIT")
        try:
            function = "pg_advisory_lock" if wait else "pg_try_advisory_lock"
            yield connection.scalar(sqlalchemy.text(f"SELECT {function}({int.from_bytes(digest)})")) is not False
        finally:
            connection.invalidate()
            connection.close()


def _database_error(error: BaseException | None) -> SQLAlchemyError | None:
    while error is not None and not isinstance(error, SQLAlchemyError):
        error = error.__cause__ or error.__context__
    return error
