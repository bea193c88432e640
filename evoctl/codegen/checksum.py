"""The checksum in each exported file, which distinguishes an edit from a change of formatting.

It covers the code and the words of the comments. It ignores what git, clang-format, black and ruff change: line
endings, white space, the wrapping of comments and strings, and in Python quotes, brackets and trailing commas.
"""

import ast
import hashlib
import io
import re
import tokenize
import zlib
from collections.abc import Iterator
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from evoctl.codegen.metadata import BANNER
from evoctl.files import read_limited

_MAX_FILE_BYTES = 256 * 2**20
_BANNER_SEARCH_LENGTH = 8000  # in characters; the banner may follow a license notice
_DIGIT_COUNT = 16
_PLACEHOLDER = "0" * _DIGIT_COUNT

# A formatter may wrap a comment between any two words.
_WORD_SEPARATOR = r"[\s*/#]+"
_BANNER_PATTERN = re.compile(
    rf"{BANNER.replace(' ', _WORD_SEPARATOR)}{_WORD_SEPARATOR}(?P<version>\S+?)\.{_WORD_SEPARATOR}"
    rf".*?Controller{_WORD_SEPARATOR}(?P<fingerprint>[0-9a-f]{{16}})\b"
    rf"(?:{_WORD_SEPARATOR}Checksum{_WORD_SEPARATOR}(?P<checksum>[0-9a-f]{{{_DIGIT_COUNT}}})\b)?",
    re.DOTALL,
)
_C_TOKEN = re.compile(
    r"""(?P<comment>//[^\n]*|/\*.*?\*/)
      | (?P<string>"(?:\\.|[^"\\\n])*")
      | (?P<directive>\#(?:[ \t]*define[ \t]+\w+\(?)?)
      | (?P<newline>\n)
      | \.?\d(?:[eEpP][-+]|[\w.])* | \w+ | <<=? | >>=? | \+\+ | -- | && | \|\| | -> | [-+*/%&|^<>=!]= | \S""",
    re.DOTALL | re.VERBOSE,
)
_COMMENT_LAYOUT = re.compile(r"^\s*(?:/\*+|//+|\*(?!/)|#+)|\*/\Z|\s", re.MULTILINE)

_VERSION_WITHOUT_CHECKSUM = "0.1.0"
# That version ended its sketch with this text and a CRC-32.
_SKETCH_CRC_PREFIX = "\n// Once this file differs from its checksum, an export leaves it alone: "


class Integrity(Enum):
    INTACT = auto()
    EDITED = auto()
    UNKNOWN = auto()  # exported by a version that wrote no checksum
    FOREIGN = auto()  # not written by evoctl


class Inspection(NamedTuple):
    integrity: Integrity
    fingerprint: str | None  # of the controller that the file was exported from


def add_checksum(text: str, suffix: str) -> str:
    """Return `text` with a checksum line after its fingerprint. `suffix`, such as ".h", selects the language."""
    text = re.sub(r"(?m)^(\W+)Controller [0-9a-f]{16}$", rf"\g<0>\n\1Checksum   {_PLACEHOLDER}", text, count=1)
    banner = _BANNER_PATTERN.search(text)
    assert banner and banner["checksum"]
    return _replace_checksum(text, banner, _compute_checksum(text, suffix))


def inspect_file(path: Path) -> Inspection:
    """Return whether the file at `path` is an unedited export, and of which controller. Nothing in it is executed."""
    content = read_limited(path, _MAX_FILE_BYTES) if path.is_file() else b""
    text = re.sub(r"\r+\n?", "\n", content.decode("utf-8-sig", errors="replace"))
    banner = _BANNER_PATTERN.search(text, 0, _BANNER_SEARCH_LENGTH)
    if banner is None:
        return Inspection(Integrity.FOREIGN, None)
    return Inspection(_get_integrity(text, banner, path.suffix), banner["fingerprint"])


def _get_integrity(text: str, banner: re.Match[str], suffix: str) -> Integrity:
    if banner["checksum"]:
        try:
            is_intact = banner["checksum"] == _compute_checksum(_replace_checksum(text, banner, _PLACEHOLDER), suffix)
        except SyntaxError, tokenize.TokenError, RecursionError:
            is_intact = False
    elif banner["version"] != _VERSION_WITHOUT_CHECKSUM:
        is_intact = False
    elif suffix == ".ino":
        sketch, _, crc = text.partition(_SKETCH_CRC_PREFIX)
        is_intact = crc.strip() == f"{zlib.crc32(sketch.encode()):08x}"
    else:
        return Integrity.UNKNOWN
    return Integrity.INTACT if is_intact else Integrity.EDITED


def _replace_checksum(text: str, banner: re.Match[str], checksum: str) -> str:
    return text[: banner.start("checksum")] + checksum + text[banner.end("checksum") :]


def _compute_checksum(text: str, suffix: str) -> str:
    split_source = {".py": _split_python, ".properties": _split_properties}.get(suffix, _split_c)
    code, comments = split_source(text)
    comment_text = "".join(_COMMENT_LAYOUT.sub("", comment) for comment in comments)
    return hashlib.sha256("\0".join([*code, comment_text]).encode()).hexdigest()[:_DIGIT_COUNT]


def _split_c(text: str) -> tuple[list[str], list[str]]:
    """Return the tokens and the comments. A line break is a token only where it ends a preprocessor directive."""
    code = [""]
    comments = []
    is_in_directive = False
    for token in _C_TOKEN.finditer(text.replace("\\\n", "") + "\n"):
        match token.lastgroup:
            case "comment":
                comments.append(token[0])
            case "string" if code[-1].startswith('"'):
                code[-1] = code[-1][:-1] + token[0][1:]
            case "directive":
                code.append("".join(token[0].split()))
                is_in_directive = True
            case "newline":
                if is_in_directive:
                    code.append("\n")
                is_in_directive = False
            case _:
                code.append(token[0])
    return code, comments


def _split_python(text: str) -> tuple[list[str], list[str]]:
    """Return the flattened syntax tree, in which indentation counts as structure, and the comments."""
    code = list(_flatten_tree(ast.parse(text)))
    tokens = tokenize.generate_tokens(io.StringIO(text).readline)
    # Formatters join short lines, and their comments with them.
    return code, [token.string.replace("#", "") for token in tokens if token.type == tokenize.COMMENT]


def _flatten_tree(node: ast.AST) -> Iterator[str]:
    """Yield the non-empty fields of `node`. `ast.dump` would change with each field that a Python version adds."""
    yield type(node).__name__
    if isinstance(node, ast.Constant):
        yield ascii(node.value)
        return
    for name, value in ast.iter_fields(node):
        if value:
            yield name
            for item in value if isinstance(value, list) else [value]:
                yield from _flatten_tree(item) if isinstance(item, ast.AST) else [ascii(item)]
    yield ")"


def _split_properties(text: str) -> tuple[list[str], list[str]]:
    return ["".join(line.split()) for line in text.split("\n") if line.strip()], []
