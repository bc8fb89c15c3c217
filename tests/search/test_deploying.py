import numpy as np
import pytest
import transformers
from transformers.video_utils import VideoMetadata

from tests.search.stock_settings import SETTINGS, case_of
from vlm_merger.checkpoints.export import export
from vlm_merger.estimates.workload import parse_size
from vlm_merger.model.sources import open_footage
from vlm_merger.search.deploying import usage_of


def inputs_of(processor, kind, file):
    """A video goes in as all its frames, since the stock processor reads files only with torchcodec."""
    item, more = str(file), {}
    if kind == "video":
        item = np.stack(list(open_footage(str(file)).frames(list(range(60)))))
        more = {"video_metadata": [VideoMetadata(total_num_frames=60, fps=10, duration=6)]}
    messages = [{"role": "user", "content": [{"type": kind, kind: item}, {"type": "text", "text": "What is this?"}]}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template(messages, processor_kwargs=more, **options)


@pytest.mark.parametrize("name", SETTINGS)
def test_the_call_and_the_export_give_the_input_that_was_scored(name, tmp_path):
    answerer, media, file, prompt, full_prompt = case_of(name, tmp_path)
    assert len(prompt.input_ids) < len(full_prompt.input_ids)
    expected, names = answerer.preprocessing.model_inputs([prompt]), {}
    exec(usage_of(answerer, media)["transformers"], names)
    export(answerer.source, tmp_path / "export", **SETTINGS[name][2])
    assert not list((tmp_path / "export").glob("*.py"))
    for processor in (names["processor"], transformers.AutoProcessor.from_pretrained(tmp_path / "export")):
        found = inputs_of(processor, media[0].kind, file)
        assert found["input_ids"].tolist() == expected["input_ids"].tolist()
        pixels = next(key for key in expected if key.startswith("pixel_values"))
        assert (found[pixels] - expected[pixels]).abs().mean() < 0.01


def test_what_an_engine_cannot_do_is_not_offered(tmp_path):
    clips = [parse_size(f"320x240x{frames}", "video", 2) for frames in (4, 8)]
    assert usage_of(case_of("smolvlm frames", tmp_path)[0], clips)["vllm"] is None
    assert usage_of(case_of("idefics3 pictures", tmp_path)[0], clips) is None
    assert usage_of(case_of("qwen rate", tmp_path)[0].at(fps=2, max_frame_pixels=4096), clips)["vllm"] is None
