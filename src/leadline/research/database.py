"""A SQLite file or a PostgreSQL server, as the user named it.

The password is taken out of the URL at once, and goes only to the driver as it connects. No library that might log a
URL ever has it.
"""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote

import filelock
import sqlalchemy
from sqlalchemy.exc import SQLAlchemyError

from leadline.runtime.messages import LeadlineError

# With these, a server that stops answering is given up within seconds.
_TIMEOUTS = {"connect_timeout": 5, "keepalives_idle": 5, "keepalives_interval": 2, "tcp_user_timeout": 15_000}
_FORMS = "a file, sqlite:///FILE or postgresql://USER:PASSWORD@HOST:PORT/DATABASE"


@dataclass(frozen=True)
class Database:
    url: sqlalchemy.URL
    secrets: dict[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def named(cls, flag: str, name: object) -> Self:
        text = os.fspath(name).strip() if isinstance(name, str | os.PathLike) else ""
        scheme, separator, rest = text.partition("://")
        if re.fullmatch(r"postgres(ql)?(\+psycopg2?)?", scheme) and separator:
            return cls._on_server(flag, rest)
        path = rest[1:] if scheme == "sqlite" and rest.startswith("/") else text
        if not path or re.search(r"(?i):/|password=|:.*@", path) or path == ":memory:":
            raise LeadlineError(f"{flag} takes {_FORMS}.")
        return cls.at(Path(path).expanduser())

    @classmethod
    def at(cls, file: Path) -> Self:
        return cls(sqlalchemy.URL.create("sqlite", database=str(file.absolute())))

    @classmethod
    def _on_server(cls, flag: str, rest: str) -> Self:
        in_query = r"(?i)(?<=[?&])((?:ssl)?password)=([^&]*)&?"
        secrets = {name.lower(): unquote(value) for name, value in re.findall(in_query, rest)}
        # The last @ ends the password, which people often leave unescaped.
        login, at, location = re.sub(in_query, "", rest).rpartition("@")
        if re.search(r"\?\w+=", login):
            raise LeadlineError(
                f"{flag}: it is unclear which part of the URL is the host. Write @ as %40, and ? as %3F."
            )
        user, _, password = login.partition(":")
        try:
            url = sqlalchemy.make_url(f"postgresql+psycopg://{user}{at}{location}")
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
        """Yields an engine. In the block, other libraries can connect by `url` too, and their errors are reworded."""

        def add_secrets(dialect: Any, record: Any, arguments: Any, options: dict[str, Any]) -> None:
            if dialect.name == "postgresql" and (options.get("host"), options.get("dbname")) == target:
                options |= _TIMEOUTS | options | self.secrets

        options = self.url.get_dialect()().create_connect_args(self.url)[1]
        target = options.get("host"), options.get("dbname")
        engine = sqlalchemy.create_engine(self.url)
        sqlalchemy.event.listen(sqlalchemy.Engine, "do_connect", add_secrets)
        try:
            if self.file:
                self.file.parent.mkdir(parents=True, exist_ok=True)
            with engine.connect() as connection:  # fails at once, where the libraries would retry for minutes
                sqlalchemy.inspect(connection).get_table_names()
            yield engine
        except Exception as error:
            if (cause := _database_error(error)) is None or isinstance(error, LeadlineError):
                raise
            reason = str(getattr(cause, "orig", None) or cause).strip().partition("\n")[0].rstrip(".")
            raise LeadlineError(f"Cannot use the database {self}: {reason}.") from None
        finally:
            sqlalchemy.event.remove(sqlalchemy.Engine, "do_connect", add_secrets)
            engine.dispose()

    @contextmanager
    def lock(self, engine: sqlalchemy.Engine, name: str, *, wait: bool) -> Iterator[bool]:
        """Tries to lock a name for the block, and yields whether it did. The lock ends with the process."""
        digest = hashlib.sha256(name.encode()).digest()[:7]
        if self.file:
            lock = filelock.FileLock(self.file.with_name(f".{self.file.name}.{digest.hex()}.lock"))
            with suppress(filelock.Timeout):
                lock.acquire(blocking=wait)
            try:
                yield lock.is_locked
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
