#!/usr/bin/env python3
"""Check that the files of the library import each other in no circle, and follow the layers.

An import of a name that a module only re-exports counts as an import of the file that defines it. A
re-export that its own file does not use is no import, and neither are comments and unit tests.
"""

import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[1] / "src"
LAYERS = [
    "tuning",
    "placement",
    "driver",
    "space",
    "order",
    "pool",
    "bridge",
    "api",
    "plug",
    "trace",
]
Name = tuple[str, ...]


def module_of(path: Path) -> Name:
    parts = path.relative_to(SOURCE).with_suffix("").parts
    return parts[:-1] if parts[-1] in ("mod", "lib") else parts


def code_of(path: Path) -> str:
    code = re.split(r"#\[cfg\(test\)\]\s*mod \w+ \{", path.read_text())[0]
    return re.sub(r"//.*", "", code)


def expand(tree: str) -> Iterator[str]:
    """The paths in a `use` tree."""
    if group := re.search(r"([\w:]*)\{([^{}]*)\}", tree):
        items = ",".join(group[1] + item for item in group[2].split(",") if item)
        yield from expand(tree[: group.start()] + items + tree[group.end() :])
    else:
        yield from filter(None, tree.split(","))


def absolute(module: Name, path: str) -> Name:
    names = [name for name in path.split("::") if name != "self"]
    if names[0] == "crate":
        return tuple(names[1:])
    while names[0] == "super":
        module, names = module[:-1], names[1:]
    return (*module, *names)


def main() -> None:
    paths = [path for path in SOURCE.rglob("*.rs") if not {"bin", "tests"} & set(module_of(path))]
    files = {module_of(path): path for path in paths}
    exported: dict[Name, Name] = {}
    used: dict[Name, set[Name]] = {module: set() for module in files}
    statement = re.compile(r"^ *(pub(?:\(\w+\))? )?use ([^;]+);", re.MULTILINE)
    for module, path in files.items():
        code = code_of(path)
        rest = re.sub(r"\bmod \w+;", "", statement.sub("", code))
        for is_public, tree in statement.findall(code):
            for item in expand(re.sub(r" as \w+|\s", "", tree)):
                name = absolute(module, item)
                if item.startswith(("crate", "super")) or name[: len(module) + 1] in files:
                    if is_public:
                        exported[(*module, name[-1])] = name
                    if not is_public or re.search(rf"\b{re.escape(name[-1])}\b", rest):
                        used[module].add(name)
        inline = re.findall(r"(?<![$\w:])\w+(?:::\w+)+", rest)
        for item in inline:
            name = absolute(module, item)
            if item.startswith(("crate::", "super::")) or name[: len(module) + 1] in files:
                used[module].add(name)

    def file_of(name: Name) -> Name:
        module = next(name[:end] for end in range(len(name), -1, -1) if name[:end] in files)
        target = exported.get(name[: len(module) + 1])
        return file_of(target) if target and target != name else module

    graph = {module: set(map(file_of, names)) - {module} for module, names in used.items()}
    levels = {it: LAYERS.index(it[0]) for it in files if it and it[0] in LAYERS}
    faults = [
        f"{files[user].relative_to(SOURCE)} uses the later layer {module[0]}"
        for user, level in levels.items()
        for module in graph[user]
        if levels.get(module, 0) > level
    ]
    while True:
        try:
            graphlib.TopologicalSorter(graph).prepare()
            break
        except graphlib.CycleError as error:
            circle = error.args[1][::-1]
            faults.append(" -> ".join(str(files[it].relative_to(SOURCE)) for it in circle))
            graph[circle[0]].remove(circle[1])
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
