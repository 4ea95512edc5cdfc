"""Parsing JSON, XML, YAML and CSV. An error names its line, and no file can make a parser fetch or expand anything."""

import csv
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from facetrain.core.errors import FacetrainError, get_first_line, require_module
from facetrain.core.file_io import name_read_errors, read_text

Element = Any  # of lxml

XML_OPTIONS: dict[str, Any] = {
    "resolve_entities": False,
    "no_network": True,
    "remove_comments": True,
    "remove_pis": True,
    "collect_ids": False,
}
XML_DECLARATION = re.compile(r"\A(\s*)<\?xml[^>]*>")  # an error in decoded text, and after a blank line
XML_CHUNK_LENGTH = 1 << 16
JSON_ARRAY_START, JSON_ARRAY_SEPARATOR = re.compile(r"\s*\[\s*(?=[^\]\s])"), re.compile(r"\s*(?:,\s*|(\])\s*\Z)")
CSV_DELIMITERS = ",;\t|"


def parse_numbers(text: str) -> list[float]:
    """Return the whitespace-separated numbers in `text`, or an empty list if it contains anything else."""
    try:
        return list(map(float, text.split()))
    except ValueError:
        return []


def read_json(path: str | Path) -> Any:
    with _name_json_errors(path):
        return json.loads(read_text(path))


def iterate_json_items(path: str | Path) -> Iterator[Any]:
    """Yield the items of a top-level array, of which only one is in memory at a time; or any other top-level value."""
    with _name_json_errors(path):
        text, decoder = read_text(path), json.JSONDecoder()
        if not (match := JSON_ARRAY_START.match(text)):
            yield from [content] if (content := json.loads(text)) != [] else []
        while match and not match.lastindex:
            item, offset = decoder.raw_decode(text, match.end())
            if not (match := JSON_ARRAY_SEPARATOR.match(text, offset)):
                raise json.JSONDecodeError("Expecting ',' or a final ']'", text, offset)
            yield item


def read_xml(path: str | Path) -> Element:
    etree = _import_etree()
    try:
        return etree.fromstring(XML_DECLARATION.sub(r"\1", read_text(path)), _get_xml_parser())
    except etree.XMLSyntaxError as error:
        raise _describe_xml_error(path, error) from error


def iterate_xml_children(path: str | Path, root_tag: str, tags: tuple[str, ...]) -> Iterator[Element]:
    """Yield the root's children with one of `tags`, if the root is `root_tag`. Each is cleared after its turn."""
    etree, text = _import_etree(), XML_DECLARATION.sub(r"\1", read_text(path))
    parser = etree.XMLPullParser(tag=tags, **XML_OPTIONS)
    try:
        for offset in range(0, len(text) + XML_CHUNK_LENGTH, XML_CHUNK_LENGTH):
            parser.feed(text[offset : offset + XML_CHUNK_LENGTH]) if offset < len(text) else parser.close()
            for _, element in parser.read_events():
                if (parent := element.getparent()) is not None and parent.tag == root_tag:
                    yield element
                    element.clear(keep_tail=True)
    except etree.XMLSyntaxError as error:
        raise _describe_xml_error(path, error) from error


def read_yaml(path: str | Path) -> Any:
    require_module("yaml", f"reading {path}", "pyyaml")
    import yaml

    try:
        return yaml.safe_load(read_text(path).expandtabs(2))  # YAML forbids tabs as indentation
    except RecursionError as error:
        raise _describe_depth_error(path) from error
    except (yaml.YAMLError, ValueError) as error:
        raise FacetrainError(f"{path} is not valid YAML ({' '.join(str(error).split())[:160]}); correct it") from error


def iterate_csv_rows(path: str | Path) -> Iterator[tuple[int, list[str]]]:
    """Stream `(line_number, cells)` of the rows that are not blank.

    The delimiter is the one of `CSV_DELIMITERS` that splits the first row into the most cells, or that of Excel's
    `sep=` line.
    """
    with name_read_errors(path), Path(path).open(encoding="utf-8-sig", newline="") as file:
        line_number, line = next((pair for pair in enumerate(file, 1) if pair[1].strip()), (1, ""))
        try:
            if match := re.fullmatch(r'"?sep=(.)"?\s*', line):
                delimiter, line = match[1], "\n"
            else:
                cell_counts = {key: len(next(csv.reader([line], delimiter=key), [])) for key in CSV_DELIMITERS[::-1]}
                delimiter = max(cell_counts, key=cell_counts.__getitem__)
            reader = csv.reader(chain([line], file), delimiter=delimiter, skipinitialspace=True)
            offset = line_number - 1
            for cells in reader:
                line_number = offset + reader.line_num
                if any(cells):
                    yield line_number, cells
        except csv.Error as error:
            raise FacetrainError(f"{path}:{line_number}: not valid CSV ({error}); correct it") from error


@contextmanager
def _name_json_errors(path: str | Path) -> Iterator[None]:
    try:
        yield
    except RecursionError as error:
        raise _describe_depth_error(path) from error
    except ValueError as error:
        raise FacetrainError(f"{path} is not valid JSON ({get_first_line(error)}); correct it") from error


@cache
def _import_etree() -> Any:
    require_module("lxml", "reading XML")
    from lxml import etree

    return etree


@cache
def _get_xml_parser() -> Any:
    return _import_etree().XMLParser(**XML_OPTIONS)  # lxml locks a parser that threads share


def _describe_xml_error(path: str | Path, error: SyntaxError) -> FacetrainError:
    if "depth" in error.msg:
        return _describe_depth_error(path)
    return FacetrainError(f"{path}:{error.lineno}: not valid XML ({get_first_line(error)[:80]}); correct it")


def _describe_depth_error(path: str | Path) -> FacetrainError:
    return FacetrainError(f"{path} is nested past the limit of a few hundred levels; check that it is the right file")
