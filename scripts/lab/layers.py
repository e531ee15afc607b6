# SPDX-License-Identifier: GPL-2.0
"""The layer lint: imports between the folders of src/ run one way.

A layer is the module src/NAME.rs and the folder src/NAME/. The crate root, src/lib.rs, may import
every layer. No layer may import an item of the crate root.
"""

import graphlib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

Table = Mapping[str, Sequence[str]]
ModulePath = tuple[str, ...]

# Each layer, and the layers that it may import.
LAYERS: Table = {
    "verbs": ("kverbs", "eth", "rnic", "common"),
    "kverbs": ("rnic", "common"),
    "eth": ("common",),
    "rnic": ("common",),
    "common": (),
}
CRATE_ROOT = "lib.rs"
TABLE_NAME = "LAYERS in scripts/lab/layers.py"

_TOKEN = re.compile(
    r"""
      (?P<ignored> \s+ | //[^\n]*
        | [bc]?r(?P<hashes>\#*)".*?"(?P=hashes)     # a raw string
        | [bc]?"(?:\\.|[^"\\])*"                    # a string
        | b?'(?:\\.[^']*|[^'\\])'                   # a character, but not a lifetime
      )
    | /\* | :: | (?:r\#)?\w+ | .
    """,
    re.VERBOSE | re.DOTALL,
)
_COMMENT_MARK = re.compile(r"/\*|\*/")


class Token(NamedTuple):
    text: str
    line: int


class Import(NamedTuple):
    """A path that a file names, resolved from the crate root. A glob ends in `*`."""

    path: ModulePath
    line: int


def _comment_end(source: str, start: int) -> int:
    """The end of the block comment at `start`. Rust's block comments nest."""
    depth = 0
    for mark in _COMMENT_MARK.finditer(source, start):
        depth += 1 if mark[0] == "/*" else -1
        if depth == 0:
            return mark.end()
    return len(source)


def _tokens(source: str) -> Iterator[Token]:
    """Leaves out comments and literal text. `$crate` comes as `$` and `crate`."""
    start, line = 0, 1
    while match := _TOKEN.match(source, start):
        end = match.end()
        if match[0] == "/*":
            end = _comment_end(source, start)
        elif not match["ignored"]:
            yield Token(match[0].removeprefix("r#"), line)
        line += source.count("\n", start, end)
        start = end


class _Parser:
    """Finds the paths in one file that start with `crate`, `super` or `self`."""

    def __init__(self, source: str, module: ModulePath) -> None:
        self._tokens = [*_tokens(source)]
        self._position = 0
        # The enclosing module, for the file and for each brace that is open.
        self._modules = [module]

    def _next_is(self, *texts: str) -> bool:
        ahead = self._tokens[self._position : self._position + len(texts)]
        return tuple(token.text for token in ahead) == texts

    def _accept(self, *texts: str) -> bool:
        found = self._next_is(*texts)
        self._position += len(texts) * found
        return found

    def _take(self) -> Token:
        self._position += 1
        return self._tokens[min(self._position, len(self._tokens)) - 1]

    def _more(self) -> bool:
        return self._position < len(self._tokens)

    def _use_tree(self, base: ModulePath) -> Iterator[Import]:
        """Reads a path that continues `base`, or a `{group}` of such paths."""
        if self._accept("{"):
            while self._more() and not self._accept("}"):
                yield from self._use_tree(base)
                if self._accept("as"):
                    self._take()
                self._accept(",")
            return
        name, line = self._take()
        path = {"crate": (), "super": base[:-1], "self": base}.get(name, (*base, name))
        if self._accept("::"):
            yield from self._use_tree(path)
        else:
            yield Import(path, line)

    def imports(self) -> Iterator[Import]:
        while self._more():
            module = self._modules[-1]
            if any(self._accept("pub", "(", word, ")") for word in ("crate", "super")):
                continue
            if self._accept("pub", "(", "in"):
                # A visibility imports nothing.
                list(self._use_tree(module))
            elif self._accept("extern", "crate"):
                name, line = self._take()
                if name == "self":
                    yield Import((), line)
            elif self._next_is("crate") or self._next_is("super") or self._next_is("self", "::"):
                yield from self._use_tree(module)
            elif self._accept("mod"):
                name = self._take().text
                if self._accept("{"):
                    self._modules.append((*module, name))
            elif self._accept("{"):
                self._modules.append(module)
            elif self._take().text == "}" and len(self._modules) > 1:
                self._modules.pop()


def _table_problems(table: Table) -> Iterator[str]:
    for layer, allowed in table.items():
        for name in allowed:
            if name not in table:
                yield f"{TABLE_NAME}: `{layer}` may import `{name}`, which is not a layer"
    try:
        graphlib.TopologicalSorter(table).prepare()
    except graphlib.CycleError as error:
        yield f"{TABLE_NAME} has a circle: {' -> '.join(reversed(error.args[1]))}"


def _file_problems(src: Path, file: Path, table: Table) -> Iterator[str]:
    module = file.relative_to(src).with_suffix("").parts
    module = module[:-1] if module[-1] == "mod" else module
    layer = module[0]
    allowed = ", ".join(table[layer]) or "no other layer"
    for path, line in _Parser(file.read_text(), module).imports():
        target = path[0] if path else ""
        if target != layer and target not in table[layer]:
            culprit = f"layer `{target}`" if target in table else "the crate root"
            yield (
                f"{file.relative_to(src.parent)}:{line}: layer `{layer}` imports {culprit} "
                f"({'::'.join(('crate', *path))}). `{layer}` may import: {allowed}"
            )


def problems(src: Path, table: Table = LAYERS) -> list[str]:
    """One message for each import, file or folder under `src` that goes against `table`."""
    found = [*_table_problems(table)]
    for entry in sorted(src.iterdir()):
        if entry.is_dir() and entry.name in table:
            for file in sorted(entry.rglob("*.rs")):
                found += _file_problems(src, file, table)
        elif entry.is_file() and entry.suffix == ".rs" and entry.stem in table:
            found += _file_problems(src, entry, table)
        elif entry.name != CRATE_ROOT:
            found.append(
                f"{entry.relative_to(src.parent)}: not in a layer. "
                f"Move it into one of {', '.join(table)}, or add it to {TABLE_NAME}"
            )
    return found
