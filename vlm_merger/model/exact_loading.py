"""Loading that refuses weights which do not fit the model."""

from collections.abc import Iterable
from typing import Any

from .errors import UserError


def require_exact_weights(
    source: object, missing: Iterable[Any] = (), unused: Iterable[Any] = (), ill_shaped: Iterable[Any] = ()
) -> None:
    """transformers only warns when it leaves a weight random or unused."""
    for fault, found in [("lacks", missing), ("has unused", unused), ("has ill-shaped", ill_shaped)]:
        names = sorted(map(str, found))
        if names:
            more = f" and {len(names) - 4} more" if len(names) > 4 else ""
            raise UserError(f"{source} {fault} weights: {', '.join(names[:4])}{more}. They do not fit its config.")


class ExactLoading:
    @classmethod
    def from_pretrained(cls, source: Any, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        kwargs.setdefault("use_kernels", False)  # or a GPU would fetch kernels from the hub
        kwargs["ignore_mismatched_sizes"] = True  # reported below, by name
        model, info = super().from_pretrained(source, *args, output_loading_info=True, **kwargs)  # type: ignore[misc]
        require_exact_weights(source, info["missing_keys"], info["unexpected_keys"], info["mismatched_keys"])
        return (model, info) if output_loading_info else model
