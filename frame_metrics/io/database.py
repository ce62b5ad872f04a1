"""Opens a table or a query as an Ibis table, so that the rows stay in the database."""

import os
from collections.abc import Generator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

lazy import ibis
lazy import sqlglot

from frame_metrics.io.credentials import MASK, PASSWORD_VARIABLE, is_url

# The packages whose exceptions mean that a database rejected a query.
_DRIVER_PACKAGES = frozenset(
    {"_duckdb", "clickhouse_connect", "databricks", "duckdb", "google", "ibis", "psycopg"}
    | {"snowflake", "sqlglot", "trino"}
)
_POSTGRES_SCHEMES = ("postgres", "postgresql")
_CONNECT_TIMEOUT_SECONDS = 30


class DatabaseInput(NamedTuple):
    """A connection URL or the path of a DuckDB file, and either a table name or a query."""

    location: str
    table: str | None
    query: str | None

    def __repr__(self) -> str:
        return f"DatabaseInput({MASK}, {self.table!r}, {self.query!r})"


@contextmanager
def open_database(source: DatabaseInput) -> Generator[Any]:
    """Yield an Ibis table. A database's error in the block becomes a ValueError."""
    if (source.table is None) == (source.query is None):
        raise ValueError("a database requires either --table or --query; pass one of them")
    if find_spec("ibis") is None:
        raise ImportError('reading a database requires Ibis; pip install "frame-metrics[ibis]"')
    arguments = _get_connect_arguments(source.location) if is_url(source.location) else {}
    try:
        connection = _connect(source.location, arguments)
    except Exception as error:  # Each driver has its own exceptions.
        cause = _describe_error(error, arguments)
        raise ValueError(f"cannot connect to the database: {cause}") from None
    try:
        yield _get_table(connection, source)
    except Exception as error:
        if type(error).__module__.partition(".")[0] not in _DRIVER_PACKAGES:
            raise
        raise ValueError(f"the query failed: {_describe_error(error, arguments)}") from None
    finally:
        connection.disconnect()


def _get_connect_arguments(url: str) -> dict[str, str]:
    """Return the arguments that supplement `url`. Its password overrides the environment's."""
    try:
        parts = urlsplit(url)
        # A "/", "?" or "#" in the password would end the host, which errors then quote.
        is_valid = "@" not in parts.path + parts.query + parts.fragment and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ValueError(
            "the connection URL is invalid; check its port and percent-encode special characters, "
            f"or pass the password in {PASSWORD_VARIABLE}"
        )
    parameters = parse_qs(parts.query)
    arguments = {}
    passwords = [unquote(parts.password or ""), *parameters.get("password", [])]
    if parts.scheme != "duckdb":
        passwords.append(os.environ.get(PASSWORD_VARIABLE, ""))
    if password := next(filter(None, passwords), None):
        arguments["password"] = password
    if parts.scheme in _POSTGRES_SCHEMES and "connect_timeout" not in parameters:
        arguments["connect_timeout"] = str(_CONNECT_TIMEOUT_SECONDS)
    return arguments


def _connect(location: str, arguments: Mapping[str, str]) -> Any:
    if is_url(location) and not location.startswith("duckdb://"):
        return ibis.connect(location, **arguments)
    return ibis.duckdb.connect(Path(location.removeprefix("duckdb://")), read_only=True)


def _get_table(connection: Any, source: DatabaseInput) -> Any:
    if source.query is not None:
        query = source.query.strip().removesuffix(";")
    else:
        # In a query, the name follows the database's rules for letter case, schemas and views.
        dialect = connection.dialect
        table = sqlglot.parse_one(str(source.table), into=sqlglot.exp.Table, dialect=dialect)
        query = f"SELECT * FROM {table.sql(dialect=dialect)}"
    return connection.sql(query, schema=_get_query_schema(connection, query))


def _get_query_schema(connection: Any, query: str) -> Any:
    """Return the schema of `query`, or None if Ibis can infer it.

    Ibis 12 fails to on DuckDB 2. On PostgreSQL it creates a view, which a replica does not allow.
    """
    empty_query = f"SELECT * FROM (\n{query}\n) AS input_rows LIMIT 0"
    if connection.name == "duckdb":
        return ibis.Schema.from_pyarrow(connection.con.sql(empty_query).to_arrow_table().schema)
    if connection.name != "postgres":
        return None
    with connection.begin() as cursor:
        columns = cursor.execute(empty_query).description
        type_ids = [column.type_code for column in columns]
        type_query = "SELECT format_type(id, NULL) FROM unnest(%s::oid[]) AS id"
        type_names = cursor.execute(type_query, [type_ids]).fetchall()
    return ibis.Schema.from_tuples(
        (column.name, connection.compiler.type_mapper.from_string(type_name))
        for column, (type_name,) in zip(columns, type_names, strict=True)
    )


def _describe_error(error: Exception, arguments: Mapping[str, str]) -> str:
    message = str(error) or type(error).__name__
    if "password" in arguments:
        message = message.replace(arguments["password"], MASK)
    return message.strip().partition("\n")[0]
