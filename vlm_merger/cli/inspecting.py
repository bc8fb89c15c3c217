"""The two things that `inspect` shows."""

from pathlib import Path
from typing import Any

from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.cli.options import print_json
from vlm_merger.data.media import Reader
from vlm_merger.data.sample import Sample
from vlm_merger.estimates import skipping
from vlm_merger.evaluation import inspection
from vlm_merger.reports import inspection as inspection_views
from vlm_merger.reports import plan as plan_views
from vlm_merger.support.terminal import out as terminal

Samples = list[tuple[Sample, Reader]]


def show_weights(source: ModelSource, samples: Samples, caps: dict[str, Any], out: Path | None, as_json: bool) -> None:
    inspector = inspection.Inspector(source, **caps)
    pictures = inspector.inspect(samples)
    if out:
        inspection_views.draw(pictures[0], inspector.name, inspector.encoder.size, out)
    if as_json:
        print_json(inspection.measure(pictures))
    else:
        terminal.print(inspection_views.render(inspection.measure(pictures)))


def show_plan(source: ModelSource, samples: Samples, caps: dict[str, Any], out: Path | None, as_json: bool) -> None:
    """It needs no weights."""
    source.config.spec.require_plannable()
    encoder = source.preprocessing.at(**caps).encoder()
    laid_out = [(encoder.layout(sample), reader) for sample, reader in samples if sample.media]
    cost = skipping.cost_of((encoder.encode(layout, reader) for layout, reader in laid_out), source.shapes)
    if out:
        layout, reader = laid_out[0]
        first = encoder.encode(layout, reader)
        title = skipping.describe(skipping.cost_of([first], source.shapes))
        plan_views.draw(plan_views.panels_of(first, layout.views, encoder), title, out)
    if as_json:
        print_json({"boldness": caps["boldness"], **cost})
    else:
        terminal.print(skipping.describe(cost))
