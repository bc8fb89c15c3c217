"""Token dropping: the source's own merger, of whose tokens each tile keeps those that lie farthest from their mean."""

from typing import Any

from torch import Tensor, nn

from .blocks import tiles_in_blocks
from .errors import UserError
from .sizing import count_tokens


class Drop(nn.Module):
    takes_rows = True  # and not blocks, since those of `stock` have another size

    def __init__(self, stock: Any, size: int) -> None:
        super().__init__()
        self.stock = stock
        self.size = size

    @staticmethod
    def check_settings(options: dict[str, Any], projector_width: int | None, new_lm: bool) -> None:
        if new_lm or options or projector_width:
            raise UserError("The merger drop keeps the source's own, so it takes no llm, option or projector_width.")

    @staticmethod
    def check_source(title: str, needs_grid: bool, inherits: bool, size: int, source_size: int) -> None:
        if needs_grid:
            raise UserError(f"The merger drop is for SmolVLM. {title} places its tokens on a full grid.")
        if not inherits:
            raise UserError("The merger drop keeps some of the source's own tokens, so it needs --inherit.")
        if size < source_size:
            raise UserError(
                f"The merger drop cannot add tokens, so its size must be at least the source's {source_size}."
            )

    def forward(self, x: Tensor, grid_thw: Tensor | None = None, size: int | None = None) -> Tensor:
        """x [N,d], row by row → [B,out] in their order, as many as blocks of this size would give."""
        if grid_thw is None:
            return x
        side = int(grid_thw[0, 1])
        tiles = x.unflatten(0, (-1, side, side))
        blocks, _ = tiles_in_blocks(tiles, self.stock.size)
        tokens = self.stock(blocks, grid_thw).unflatten(0, (len(tiles), -1))
        values = tokens.detach().float()
        distances = (values - values.mean(1, keepdim=True)).norm(dim=-1)
        ranked = distances.argsort(dim=1, descending=True, stable=True)  # blank parts can tie
        kept = ranked[:, : count_tokens((1, side, side), size or self.size)]
        return tokens.take_along_dim(kept.sort().values.unsqueeze(-1), 1).flatten(0, 1)

    def inherit(self, stock: nn.Module) -> None:
        self.stock.load_state_dict(stock.state_dict())
