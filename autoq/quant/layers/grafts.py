"""Gives a module plain layers as children and a forward that calls them, while it stays an instance of its class."""

from functools import cache
from typing import Any


class Graft:
    """A mixin that goes before the module's own class."""

    _bases: tuple[type, type]

    @classmethod
    def fits(cls, module: Any) -> bool:
        raise NotImplementedError

    @classmethod
    def onto(cls, module: Any) -> None:
        """In place."""
        children = cls.take_layers(module)
        module.__class__ = type(_blank(cls, type(module)))
        module._modules.update(children)

    @classmethod
    def take_layers(cls, module: Any) -> dict[str, Any]:
        """Takes the weights out of the module, and returns them as layers."""
        raise NotImplementedError

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, self._bases, self.__getstate__()


@cache
def _grafted(graft: type, own: type) -> type:
    return type(own.__name__, (graft, own), {"_bases": (graft, own), "__module__": own.__module__})


def _blank(graft: type, own: type) -> Any:
    return object.__new__(_grafted(graft, own))
