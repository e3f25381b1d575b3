"""Putting the library's messages in the words of the command line, where advice is a flag."""

from __future__ import annotations

import re
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any, TextIO

_QUOTED = r"""(?<!\w)'[^'\n]*'|"[^"\n]*\""""
# A name that is no part of a flag, a path or a file's name.
_NAME = r"(?<![\w/\\.-])(?P<name>[a-z]+(?:_[a-z]+)*)(?![\w/\\-]|\.\w)"
_VALUE = rf"{_QUOTED}|\[[^\]]*\]|[\w.+-]*\w"
_PYTHON_NAME = (
    r"(?<![\w/\\.-])(?:(?:scident\.)?(?:tl|pp|pl|io)\.[a-z_]{5,}|scident\.[A-Za-z]{6,}|\w+\.\w+\(|[a-z_]+=\S"
    r"|setup_anndata|load_query_data|select_genes)"
)
_SLOTS = [
    (r"adata\.obs\[('[^']*')\]", r"the column \1"),
    (r"adata\.layers\[('[^']*')\]", r"the layer \1"),
    (r"in adata\.obs, which has", "a column of the cells, which have"),
    (r"in adata\.layers, which has", "among the layers, which are"),
    (r"adata\.(X|raw|obs|var|obsm|uns)\b", r"the input's \1"),
    (r"(?<![\w/\\.'-])adata(?![\w/\\'-]|\.\w)", "the input"),
]


def as_flags(text: str, options: Collection[str]) -> str:
    """Reword keywords as flags, and drop further advice that only Python can follow.

    >>> message = "adata.X is odd. Pass layer='umis', or set batch_key. Or call tl.embed()."
    >>> as_flags(message, ["layer", "batch_key"])
    "the input's X is odd. Pass --layer 'umis', or set --batch-key."
    """

    def reword(found: re.Match[str]) -> str:
        name = found["name"]
        value = found["value"]
        if name == "train" and value == "False":
            return "--no-model"
        # A plain word, such as "control", is a keyword only before an equals sign.
        if name not in options or not ("_" in name or found["equals"]):
            return found[0]
        flag = f"--{name.replace('_', '-')}"
        if value in (None, "True"):
            return flag
        return " ".join([flag, *(re.findall(_QUOTED, value) or [value])])

    lines = []
    for line in text.split("\n"):
        for pattern, words in _SLOTS:
            line = re.sub(pattern, words, line)
        line = re.sub(rf"{_QUOTED}|{_NAME}(?P<equals>=(?P<value>{_VALUE})?)?", reword, line)
        line = re.sub(
            r"(--[a-z-]+)(?: \((?:in Python, )?\1\)|,? or \1\b)", r"\1", line
        )  # the message gave both forms
        line = re.sub(rf"{_PYTHON_NAME}\w* or (?=--)", "", re.sub(r"scident\.(?=pp\.|tl\.)", "", line))
        first, *others = re.split(r"(?<=\.) (?=[A-Z]|the )", line)
        usable = [other for other in others if not re.search(_PYTHON_NAME, re.sub(_QUOTED, "''", other))]
        lines.append(" ".join([first, *(other[0].upper() + other[1:] for other in usable)]))
    return "\n".join(lines)


class _Reworded:
    """A stream that rewords what is written to it."""

    def __init__(self, stream: TextIO, options: Collection[str]):
        self._stream = stream
        self._options = options

    def write(self, text: str) -> int:
        return self._stream.write(as_flags(text, self._options))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def console_in_flags(options: Collection[str]) -> Iterator[None]:
    """Reword everything that the block logs or warns of, and its progress."""
    stream: Any = _Reworded(sys.stderr, options)
    with redirect_stderr(stream):
        yield
