"""An extension of vLLM's worker, which times a Qwen model's parts in a running server."""

import time
from collections import Counter
from typing import Any

import torch


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class Timers:
    get_model: Any

    def start_timers(self) -> None:
        """The tower's time includes its mergers'."""
        model, self.spent, self.undo = self.get_model(), Counter(), []
        self.time("tower", model, "embed_multimodal")
        self.time("lm", model, "forward")
        for merger in [model.visual.merger, *model.visual.deepstack_merger_list]:
            for method in ("forward", "shared_inputs"):
                if hasattr(merger, method):
                    self.time("mergers", merger, method)

    def time(self, part: str, owner: Any, method: str) -> None:
        work = getattr(owner, method)

        def timed(*args: Any, **kwargs: Any) -> Any:
            began, result = now(), work(*args, **kwargs)
            self.spent[part] += now() - began
            return result

        setattr(owner, method, timed)
        self.undo.append((owner, method))

    def stop_timers(self) -> dict[str, float]:
        """Seconds, by part."""
        for owner, method in self.undo:
            delattr(owner, method)
        return dict(self.spent)
