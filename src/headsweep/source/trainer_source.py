"""The source of a trainer's code: an installed package, or a user's file and the modules in its directory."""

import ast
import hashlib
import pickletools
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

from headsweep.core.errors import InputError, prefix_errors, suggest
from headsweep.core.hashing import digest
from headsweep.core.secret_scan import find_secret
from headsweep.core.user_code import is_user_file

ENTRY_POINT_GROUP = "headsweep.trainers"
PICKLE, PICKLE_HASH = "trainer.pkl", "trainer.hash"
"""The file names of the pickle and the hash of a trainer class that was passed to the Python API.

The hash is stored separately, because the pickle's bytes change with the code's line numbers.
"""
PYTHON_VERSION = "{}.{}".format(*sys.version_info)
"""The Python version, stored in the PICKLE_HASH file because pickled bytecode runs only on the same version."""
PARENT_PLACEHOLDER = "_up_"
"""The path component that replaces `..` in the name of a file outside the trainer's directory."""
COPY_MARKER = ".copy"
"""The marker file of a copied trainer directory. Its non-package subdirectories are added to `sys.path`."""


@dataclass(frozen=True)
class TrainerSource:
    name: str
    """An entry point's name, `file.py:ClassName`, `package.module:ClassName` or `trainer.pkl:ClassName`."""
    directory: str | None = None
    files: dict[str, bytes] = field(default_factory=dict)
    """A snapshot of file contents by path in `directory`, unaffected by later edits. An installed trainer has none."""
    extras: dict[str, bytes] = field(default_factory=dict)
    """The other local files that the trainer imported or opened at run time. The sweep stores a hash of each."""
    withheld: dict[str, str] = field(default_factory=dict)
    """The reason why each file was excluded from storage, by file name.

    If the original of such a file has changed since, the file is absent from `all_files`.
    """

    @cached_property
    def secret_files(self) -> dict[str, str]:
        """The detection reason for each file that may contain a secret, by file name.

        These files are sent to workers, but are never stored or published.
        """
        reasons = {name: self.find_secret(name, content) for name, content in self.all_files.items()}
        return {name: reason for name, reason in reasons.items() if reason} | self.withheld

    def find_secret(self, name: str, content: bytes) -> str | None:
        if name in (PICKLE, PICKLE_HASH):  # A class is scanned before it is pickled.
            return None
        with suppress(OSError):
            mode, entry_mode = (self.get_file_path(x).stat().st_mode for x in (name, next(iter(self.files), ".")))
            if entry_mode & stat.S_IRGRP and not mode & (stat.S_IRGRP | stat.S_IROTH):
                return "only its owner may read it"
        return find_secret(name, content)

    @property
    def all_files(self) -> dict[str, bytes]:
        """All files that a copy of the trainer needs."""
        return self.files | self.extras | ({COPY_MARKER: b""} if self.extras else {})

    def get_file_path(self, name: str) -> Path:
        """Return the path of the file `name` in `directory`.

        If that path does not exist, `PARENT_PLACEHOLDER` components are resolved as `..`.
        """
        root = Path(self.directory or ".")
        return root / name if (root / name).exists() else root / name.replace(f"{PARENT_PLACEHOLDER}/", "../")

    @cached_property
    def hash(self) -> str:
        """A hash of the code that ignores comments, docstrings and formatting."""
        return digest({name: compute_semantic_hash(name, text) for name, text in self.files.items() if name != PICKLE})

    @cached_property
    def text_hash(self) -> str:
        lines = {name: b"\n".join(text.splitlines()) for name, text in self.files.items()}
        return digest({name: hashlib.sha256(text).hexdigest() for name, text in lines.items()})


def find_trainer_source(reference: str, key: str = "trainer") -> TrainerSource:
    """Return the source of the trainer `reference`. Error messages are prefixed with `key`.

    `reference` may start with a directory, as in `code/package.module:ClassName`.
    """
    with prefix_errors(key):
        return _resolve_reference(reference)


def _resolve_reference(reference: str) -> TrainerSource:
    location, colon, name = reference.rpartition(":")
    if not colon:
        return _find_installed_trainer(reference)
    path, files = Path(location), dict[str, bytes]()
    directory = path.parent
    if path.name == PICKLE:
        files = {file: _read_file(directory / file) for file in (PICKLE, PICKLE_HASH)}
    elif path.suffix == ".py":
        _collect_file(directory, path, files)
    elif (root := directory if "/" in location else _find_local_root(location)) is None:
        return TrainerSource(reference)
    else:
        directory = root
        _collect_module(directory, path.name.split("."), files)
        if not {f"{path.name.replace('.', '/')}{suffix}" for suffix in (".py", "/__init__.py")} & set(files):
            raise InputError(f"there is no module {path.name} in {directory}.")
    return TrainerSource(f"{path.name}:{name}", str(directory), files)


def _find_installed_trainer(name: str) -> TrainerSource:
    installed_names = entry_points(group=ENTRY_POINT_GROUP).names
    if "." in name and name not in installed_names:
        raise InputError(f"the class name is missing from {name}. Append it, as in {name}:MyTrainer.")
    if name.lower() not in installed_names and name not in installed_names:
        raise InputError(f"no trainer named {name} is installed. {suggest(name, installed_names)}")
    return TrainerSource(name if name in installed_names else name.lower())


def _find_local_root(module: str) -> Path | None:
    """Return the directory that contains the top-level package of `module`, or None if that is installed."""
    top_package = module.partition(".")[0]
    spec = find_spec(top_package) if top_package.isidentifier() and top_package != "__main__" else None
    if spec is None:
        raise InputError(f"{top_package} is not installed, and is not in the sweep file's or the working directory.")
    location = next(iter(spec.submodule_search_locations or ()), spec.origin or "")
    return Path(location).parent if Path(location).is_absolute() and is_user_file(location) else None


def _read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None


def _collect_file(directory: Path, path: Path, files: dict[str, bytes]) -> None:
    name = path.relative_to(directory).as_posix()
    if name in files:
        return
    files[name] = _read_file(path)
    try:
        tree = ast.parse(files[name], str(path))
    except SyntaxError as error:
        raise InputError(f"{path}, line {error.lineno}: {error.msg}.") from None
    for module in _find_imports(tree, name.split("/")[:-1]):
        _collect_module(directory, module, files)


def _collect_module(directory: Path, module: list[str], files: dict[str, bytes]) -> None:
    for depth in range(1, len(module) + 1):
        stem = directory.joinpath(*module[:depth])
        for candidate in (Path(f"{stem}.py"), stem / "__init__.py"):
            if candidate.is_file():
                _collect_file(directory, candidate, files)


def find_imported_names(name: str, text: bytes) -> Iterator[str]:
    with suppress(SyntaxError):
        for module in _find_imports(ast.parse(text), name.split("/")[:-1]) if name.endswith(".py") else ():
            yield from (".".join(module[:depth]) for depth in range(1, len(module) + 1))


def find_imported_packages(source: TrainerSource) -> set[str]:
    """Return the top-level names of the third-party modules that the code imports."""
    names = {name for path, text in source.all_files.items() for name in find_imported_names(path, text)}
    if PICKLE in source.files:  # A pickle names each module in a string.
        strings = (argument for _, argument, _ in pickletools.genops(source.files[PICKLE]) if isinstance(argument, str))
        names |= {string for string in strings if string in sys.modules} - {"__main__"}
    local_names = {part for path in source.all_files for part in path.removesuffix(".py").split("/")}
    return {name.partition(".")[0] for name in names} - local_names - sys.stdlib_module_names


def _find_imports(tree: ast.AST, package: list[str]) -> Iterator[list[str]]:
    """Yield the dotted names that the import statements in `tree` may load, including those inside functions."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else []
            module = base + (node.module.split(".") if node.module else [])
            yield from ([*module, alias.name] for alias in node.names)


def compute_semantic_hash(name: str, text: bytes) -> str:
    if name.endswith(".py"):
        with suppress(SyntaxError):  # An unparsable file is hashed as raw bytes, so it matches no valid code.
            text = ast.unparse(_DocstringRemover().visit(ast.parse(text))).encode()
    return hashlib.sha256(text).hexdigest()


class _DocstringRemover(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_Pass(self, node: ast.Pass) -> None:
        """Remove `pass`, because a docstring often replaces it."""
