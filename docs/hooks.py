"""MkDocs hooks. They add the pages that lie outside docs/, and the reference from the docstrings.

The pages link to each other as files in the repository, so that they work as plain Markdown. Here
each link is turned into one to the page that the file becomes.
"""

import importlib
import os
import re
from pathlib import Path

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[1]
MODULES = "anypad", "anypad.nn", "anypad.compat", "anypad.audit"
RESULTS = {"anypad.audit": ["Report", "Layer"]}  # Users get these, but never make them.
# Each file's page.
OUTSIDE = {
    ROOT / "README.md": "index.md",
    ROOT / "CONTRIBUTING.md": "contributing.md",
    ROOT / "CHANGELOG.md": "changelog.md",
    ROOT / "LICENSE": "licence.md",
    **{path: f"examples/{path.stem}.md" for path in ROOT.glob("examples/[a-z]*.py")},
}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages = {page: _as_markdown(path) for path, page in OUTSIDE.items()}
    pages |= {f"reference/{module}.md": _reference(module) for module in MODULES}
    for page, text in pages.items():
        files.append(File.generated(config, page, content=text))
    return files


def _as_markdown(path: Path) -> str:
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".md":
        return text
    language = "python" if path.suffix == ".py" else "text"
    return f"# {path.relative_to(ROOT).as_posix()}\n\n```{language}\n{text}```\n"


def _reference(name: str) -> str:
    module = importlib.import_module(name)
    functions_first = sorted(module.__all__, key=lambda n: (n[0].isupper(), n[:3] != "pad"))
    entries = [f"::: {name}.{each}" for each in [*functions_first, *RESULTS.get(name, [])]]
    return "\n\n".join([f"# `{name}`", module.__doc__, *entries])


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    uri = page.file.src_uri
    source = next((path for path in OUTSIDE if OUTSIDE[path] == uri), ROOT / "docs" / uri)

    def on_site(link: re.Match[str]) -> str:
        path = (source.parent / link[0]).resolve()
        target = ROOT / "docs" / OUTSIDE[path] if path in OUTSIDE else path
        return Path(os.path.relpath(target, (ROOT / "docs" / uri).parent)).as_posix()

    if uri == "api.md":  # Each name in its index leads to its entry.
        markdown = re.sub(r"(?m)^\| `(anypad[\w.]+)` ", r"| [`\1`][\1] ", markdown)
        markdown = re.sub(r"(?m)( in `(anypad[\w.]*)` \|)(.*)", _with_links, markdown)
    return re.sub(r"(?<=\]\()(?!http)[\w./-]+(?=[#)])", on_site, markdown)


def _with_links(row: re.Match[str]) -> str:
    start, module, names = row.groups()
    return start + re.sub(r"`(\w+)`", rf"[`\1`][{module}.\1]", names)


class ForReaders(griffe.Extension):
    def on_class_members(self, *, cls: griffe.Class, **_: object) -> None:
        """Keeps the private fields of a dataclass out of its signature."""
        for name in [name for name in cls.members if name[0] == "_" and name[-1] != "_"]:
            cls.del_member(name)

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        """Fences each bare doctest, which Markdown would take for a quotation."""
        if obj.docstring:
            fenced = r"```pycon\n\g<0>\n```"
            obj.docstring.value = re.sub(r"(?m)^>>> .*(\n.+)*", fenced, obj.docstring.value)
