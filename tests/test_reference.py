"""Every public argument is documented. `mkdocs.yml` loads `AsImported` from here, to render what is checked."""

import dataclasses
import enum
import importlib
import inspect
import re

import griffe
import pytest

EXPORTING = ["", ".kernels", ".methods", ".regression", ".estimators", ".training"]
INTEGRATIONS = [".integrations.sklearn", ".integrations.pytorch", ".integrations.causal_learn", ".integrations.pgmpy"]
SECTION = re.compile(r"^(?:Args|Attributes):\n((?: .*\n?)+)", re.MULTILINE)
ENTRY = re.compile(r"^  \**(\w+): (.*(?:\n   .*)*)", re.MULTILINE)


def entries(*objects):
    """What the objects' own docstrings say of each name. Earlier objects win."""
    sections = [section for obj in objects[::-1] for section in SECTION.findall(inspect.cleandoc(obj.__doc__ or ""))]
    return dict(ENTRY.findall("\n".join(sections)))


def own_bases(cls):
    return [base for base in cls.__mro__ if base.__module__.startswith("ci_measures.")]


def arguments(function):
    return [name for name in inspect.signature(function).parameters if name not in ("self", "cls", "_")]


def is_fitted(cls):
    """Whether a class method builds it, so that its constructor is no part of the interface."""
    return inspect.ismethod(getattr(cls, "fit", None))


def public(module):
    """Each function, class and method: itself, its arguments, and whatever may hold its docstring."""
    defined = [name for name, obj in vars(module).items() if getattr(obj, "__module__", None) == module.__name__]
    for obj in (getattr(module, name) for name in getattr(module, "__all__", defined) if not name.startswith("_")):
        if inspect.isclass(obj):
            bases = own_bases(obj)
            has_no_arguments = issubclass(obj, enum.Enum | Warning) or getattr(obj, "_is_protocol", False)
            is_constructed = not (has_no_arguments or is_fitted(obj))
            yield obj, arguments(obj) if is_constructed else [], bases
            for name in {name for base in bases for name in vars(base) if name == "__call__" or name[0] != "_"}:
                versions = [inspect.unwrap(getattr(base, name, None)) for base in bases if name in vars(base)]
                is_generated = re.fullmatch(r"set_\w+_request", name)  # by scikit-learn
                if inspect.isroutine(versions[0]) and hasattr(versions[0], "__code__") and not is_generated:
                    yield versions[0], arguments(versions[0]), versions
        elif inspect.isfunction(inspect.unwrap(obj)):
            yield obj, arguments(obj), [obj]


@pytest.mark.parametrize("suffix", EXPORTING + INTEGRATIONS)
def test_every_argument_is_documented(suffix):
    if suffix.endswith("pytorch"):
        pytest.importorskip("torch")
    gaps = set()
    for obj, names, sources in public(importlib.import_module("ci_measures" + suffix)):
        where = f"{obj.__module__}.{obj.__qualname__}"
        # A dataclass or named tuple with no docstring is given its signature as one.
        if not any(source.__doc__ and not source.__doc__.startswith(f"{source.__name__}(") for source in sources):
            gaps.add(f"{where} has no docstring")
        if missing := [name for name in names if name not in entries(*sources)]:
            gaps.add(f"{where} lacks {', '.join(missing)}")
        if unknown := [name for name in entries(obj) if name not in names and not hasattr(obj, name)]:
            gaps.add(f"{where} has no {', '.join(unknown)}")
    assert not gaps, "\n" + "\n".join(sorted(gaps))


class AsImported(griffe.Extension):
    """Adds what the source does not show: generated constructors, inherited docstrings, and doctests as code."""

    def on_object(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = re.sub(r"^>>> .*(\n.+)*", "```pycon\n\\g<0>\n```", obj.docstring.value, flags=re.M)

    def on_class(self, *, cls, **_):
        if cls.path.startswith("ci_measures.integrations.") or not cls.parent.is_module:
            return  # the first import optional packages
        for name in {"__call__", "fit"} & set(cls.members):
            inherited = (base[name].docstring for base in cls.mro() if name in base.members and base[name].docstring)
            if not cls[name].docstring and (docstring := next(inherited, None)):
                cls[name].docstring = griffe.Docstring(docstring.value, parent=cls[name], parser=docstring.parser)
        real = getattr(importlib.import_module(cls.module.path), cls.name)
        is_record = dataclasses.is_dataclass(real) or hasattr(real, "_fields")
        is_written = "__init__" in cls.members and cls["__init__"].lineno
        if is_record and cls.docstring and not (is_fitted(real) or is_written) and arguments(real):
            self._add_constructor(cls, real)

    def _add_constructor(self, cls, real):
        parameters = [griffe.Parameter("self", kind=griffe.ParameterKind.positional_or_keyword)]
        for name, parameter in inspect.signature(real).parameters.items():
            annotation = getattr(cls.all_members.get(name), "annotation", None)
            default = None if parameter.default is parameter.empty else repr(parameter.default)
            kind = griffe.ParameterKind[parameter.kind.name.lower()]
            parameters.append(griffe.Parameter(name, annotation=annotation, kind=kind, default=default))
        cls.set_member("__init__", griffe.Function("__init__", parameters=griffe.Parameters(*parameters)))
        # As arguments, the class's own entries are checked against the signature, which attributes are not.
        known = entries(*own_bases(real))
        rows = entries(real) | {name: known[name] for name in arguments(real) if name in known}
        table = "\n\nArgs: Fields:\n" + "\n".join(f"  {name}: {text}" for name, text in rows.items())
        cls.docstring.value = SECTION.sub("", cls.docstring.value).rstrip() + (table if rows else "")
