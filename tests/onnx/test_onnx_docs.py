"""The docs' table of operators follows the code. Running this file as a script rewrites it."""

import re
from pathlib import Path

from onnx import defs

from dnnlpy._interop.onnx.definitions import ADOPTED, schema_of
from dnnlpy._interop.onnx.operators import OPERATORS
from dnnlpy._interop.onnx.schemas import NEWEST_OPSET

PAGE = Path(__file__).parents[2] / "docs" / "onnx.md"
TABLE = re.compile(r"^\| Operator \| From opset .*\n(\|.*\n)*", re.MULTILINE)
SCHEMAS = [each for each in defs.get_all_schemas_with_history() if not each.domain]


def _row(domain, name):
    operator = OPERATORS[domain, name]
    versions = sorted(e.since_version for e in SCHEMAS if (e.domain, e.name) == (domain, name))
    if not versions or (domain, name) in ADOPTED:
        versions = [1]
    first = max((each for each in versions if each <= operator.since), default=versions[0])
    newest = schema_of(domain, name, NEWEST_OPSET)
    notes = [operator.limits]
    notes += [f"no `{each}`" for each in sorted(newest.attributes.keys() - operator.formals)]
    for attribute, formal in operator.formals.items():
        if formal.choices and len(formal.choices) == 1:
            notes.append(f"`{attribute}` is {formal.choices[0]}")
    title = f"{domain}.{name}" if domain else name
    return f"| {title} | {first} | {'; '.join(filter(None, notes))} |\n"


def page_with_new_table():
    rows = (_row(domain, name) for domain, name in sorted(OPERATORS))
    table = "| Operator | From opset | Notes |\n|---|--:|---|\n" + "".join(rows)
    text, count = TABLE.subn(lambda _: table, PAGE.read_text("utf-8"))
    assert count == 1
    return text


def test_the_table_is_current():
    assert PAGE.read_text("utf-8") == page_with_new_table()


def test_every_attribute_of_every_supported_version_has_a_parameter():
    missing = {
        (schema.name, attribute)
        for schema in SCHEMAS
        if (operator := OPERATORS.get((schema.domain, schema.name)))
        if operator.since <= schema.since_version <= NEWEST_OPSET
        for attribute in schema.attributes.keys() - operator.formals
    }
    assert {name for _, name in missing} == {"value_string", "value_strings", "pool_strings"}


if __name__ == "__main__":
    PAGE.write_text(page_with_new_table(), "utf-8")
