"""A griffe extension. An optimizer's constructor is made at import, so the source lacks it."""

import inspect

import griffe

import stepwell

KINDS = {
    inspect.Parameter.POSITIONAL_OR_KEYWORD: griffe.ParameterKind.positional_or_keyword,
    inspect.Parameter.KEYWORD_ONLY: griffe.ParameterKind.keyword_only,
}


class OptimizerSignatures(griffe.Extension):
    def on_class_members(self, *, cls: griffe.Class, **_: object) -> None:
        for optimizer in stepwell.list_optimizers().values():
            if cls.path == f"{optimizer.__module__}.{optimizer.__name__}":
                given = inspect.signature(optimizer.__init__).parameters.values()
                parameters = griffe.Parameters(*(_parameter(p) for p in given if p.kind in KINDS))
                cls.set_member("__init__", griffe.Function("__init__", parameters=parameters))


def _parameter(given: inspect.Parameter) -> griffe.Parameter:
    default = None if given.default is given.empty else repr(given.default)
    return griffe.Parameter(given.name, kind=KINDS[given.kind], default=default)
