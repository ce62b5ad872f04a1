"""Formats an Ibis query as SQL text, with one named common table expression for each step."""

import re
from collections import Counter
from typing import Any

import ibis
import ibis.backends.sql.compilers as compilers
import sqlglot
from sqlglot import exp
from sqlglot.errors import SqlglotError

from frame_metrics.errors import format_value

# The name of the unbound table that `render_query` replaces.
SOURCE_PLACEHOLDER = "frame_metrics_source"

_JINJA_EXPRESSION = re.compile(r"\{\{.*\}\}", re.DOTALL)
# The marks that open an expression, a statement or a comment in Jinja.
_JINJA_OPENING = re.compile(r"\{(?=[{%#])")


def render_query(table: ibis.Table, database: str, source: str, comments: list[str]) -> str:
    """Return `comments` and the SQL of `table`, which reads `source`: a name or a dbt reference."""
    dialect = _get_compiler(database).dialect
    is_template = _JINJA_EXPRESSION.fullmatch(source.strip()) is not None
    source_sql = source.strip() if is_template else _format_table_name(source, dialect)
    query = _name_steps(_compile_table(table, database), source)
    for reference in query.find_all(exp.Table):
        if reference.name == SOURCE_PLACEHOLDER:
            reference.this.set("quoted", False)
    lines = [f"-- {line}" for comment in comments for line in comment.splitlines()]
    text = "\n".join([*lines, query.sql(dialect=dialect, pretty=True)])
    if is_template:
        text = _JINJA_OPENING.sub("{{ '{' }}", text)
    return text.replace(SOURCE_PLACEHOLDER, source_sql)


def render_aggregates(table: ibis.Table, database: str) -> dict[str, str]:
    """Return the SQL of each column of an aggregate of one table, without the table's name."""
    query = _compile_table(table, database)
    for column in query.find_all(exp.Column):
        column.set("table", None)
    dialect = _get_compiler(database).dialect
    return {
        name: column.unalias().sql(dialect=dialect)
        for name, column in zip(table.columns, query.selects, strict=True)
    }


def _get_compiler(database: str) -> Any:
    return getattr(compilers, database).compiler


def _compile_table(table: ibis.Table, database: str) -> Any:
    query = _get_compiler(database).to_sqlglot(table)
    # Ibis puts some arguments in tuples, which SQLGlot neither searches nor copies.
    for node in query.walk():
        node.args |= {key: list(value) for key, value in node.args.items() if type(value) is tuple}
    # Ibis shares nodes between their uses. The copy is a tree, which can be edited in place.
    return query.copy()


def _format_table_name(source: str, dialect: Any) -> str:
    """Validate a table name. Its quotes stay as they are, because they decide its letter case."""
    table: Any
    try:
        table = sqlglot.parse_one(source, into=exp.Table, dialect=dialect)
    except SqlglotError:
        table = None
    if table is None or table.alias or not isinstance(table.this, exp.Identifier):
        raise ValueError(
            f"--table {format_value(source)} is not a table name; write it as in SQL, with quotes "
            "around special characters, or as a dbt reference such as \"{{ ref('predictions') }}\""
        )
    return str(table.sql(dialect=dialect))


def _name_steps(query: Any, source: str) -> Any:
    """Turn each subquery to a common table expression that is named for what it does."""
    definitions = {cte.alias: cte.this for cte in query.ctes}
    query.set("with_", None)
    steps: dict[str, Any] = {}
    step_names: dict[str, str] = {}
    kind_counts: Counter[str] = Counter()

    def add_step(select: Any) -> str:
        replace_sources(select)
        kind = _classify_step(select)
        name = ""
        while not name or name in source.lower():  # A step would hide a table of its name.
            kind_counts[kind] += 1
            name = f"{kind}_{kind_counts[kind]}"
        steps[name] = select
        return name

    def replace_sources(select: Any) -> None:
        clauses = [select.args.get("from_"), *(select.args.get("joins") or ())]
        aliases = {}
        for relation in [clause.this for clause in clauses if clause is not None]:
            if isinstance(relation, exp.Subquery):
                name = add_step(relation.this)
            elif isinstance(relation, exp.Table) and relation.name in definitions:
                if relation.name not in step_names:
                    step_names[relation.name] = add_step(definitions[relation.name])
                name = step_names[relation.name]
            elif isinstance(relation, exp.Table):
                aliases[relation.alias] = "input_rows"
                relation.set("alias", exp.TableAlias(this=exp.to_identifier("input_rows")))
                continue
            else:
                continue
            aliases[relation.alias] = name
            relation.replace(exp.table_(name))
        for column in select.find_all(exp.Column):
            if column.table in aliases:
                column.set("table", exp.to_identifier(aliases[column.table]))

    replace_sources(query)
    for name, select in steps.items():
        query = query.with_(name, as_=select, copy=False)
    return query


def _classify_step(select: Any) -> str:
    if select.args.get("joins"):
        return "joined_rows"
    if select.find(exp.Window):
        return "windows"
    if select.args.get("group") or select.find(exp.AggFunc):
        return "aggregates"
    source = select.args["from_"].this.name
    return "scores" if source.startswith(("aggregates", "scores")) else "row_terms"
