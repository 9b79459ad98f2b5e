"""Checks, as the tests run, the shapes that the package's signatures state."""

import functools
import inspect
import typing

import beartype
import jaxtyping

_jaxtyped = jaxtyping.jaxtyped
passed = set()  # each function, with the types and shapes of its arguments, that the current test has checked


def _has_shape(annotation):
    if inspect.isclass(annotation) and issubclass(annotation, jaxtyping.AbstractArray):
        return True
    return any(map(_has_shape, typing.get_args(annotation)))


def check(function):
    """Beartype, on shapes alone: other bad arguments must reach the checks that a user's would."""
    function.__annotations__ = {name: hint for name, hint in function.__annotations__.items() if _has_shape(hint)}
    return beartype.beartype(function, conf=beartype.BeartypeConf(is_pep484_tower=True))


def _form(value):
    return type(value), getattr(value, "shape", None), getattr(value, "dtype", None)


def _once_per_form(plain, checked):
    """A check takes longer than most of these functions do, so it is not repeated for arguments of the same form."""

    @functools.wraps(plain)
    def call(*arguments, **keywords):
        if jaxtyping.config.jaxtyping_disable:
            return plain(*arguments, **keywords)
        form = plain, *map(_form, arguments), *keywords, *map(_form, keywords.values())
        if form in passed:
            return plain(*arguments, **keywords)
        result = checked(*arguments, **keywords)
        passed.add(form)
        return result

    return call


def _where_shapes_are_stated(definition=None, *, typechecker):
    """The hook wraps every function, and an inner one anew at each call, which would make the tests far slower."""
    if definition is None:
        return functools.partial(_where_shapes_are_stated, typechecker=typechecker)
    function = definition.__init__ if inspect.isclass(definition) else definition
    if "<locals>" in definition.__qualname__ or not any(map(_has_shape, inspect.get_annotations(function).values())):
        return definition
    checked = _jaxtyped(definition, typechecker=typechecker)
    return checked if inspect.isclass(definition) else _once_per_form(definition, checked)


def install():
    jaxtyping.jaxtyped = _where_shapes_are_stated
    jaxtyping.install_import_hook("ci_measures", "shapes.check")
