"""The notebooks run offline and learn, and what is committed of their outputs is tidy."""

import ast
import re

import nbformat
import pytest

import lightning_llm
from tests.notebooks.execute import NOTEBOOKS, execute, outputs_of, read

# Each runs as a last cell, among the notebook's own variables.
RESULTS = {
    "1_chat_model": """
assert curve("pretrain", "train/loss")[1][0] > 5 and curve("pretrain", "val/loss")[1][-1] < 2.4
assert curve("sft", "val/mean_token_accuracy")[1][-1] > 0.97
assert curve("dpo", "train/rewards/margins")[1][0] == 0 and curve("dpo", "val/rewards/margins")[1][-1] > 0.5
days = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
assert sum(f"after {day} is {then}." in ask(f"What comes after {day}?") for day, then in zip(days, days[1:])) >= 4
""",
    "2_data_engine": """
assert chats.report()["dropped"] == {"unknown role": 1, "no assistant turn": 1}
assert [round(source["share"], 2) for source in mix.report()["sources"].values()] == [0.6, 0.3, 0.1]
texts = [json.loads(line)["text"] for path in Path("remote").iterdir() for line in path.open()]
assert set(tokens.values()) == {sum(len(text) + 1 for text in set(texts))}
assert max(used["cache_limit 4MB"]) <= 4 < used["no limit"][-1]
assert len(paths) == 24 and 2 <= sum(path.exists() for path in paths) <= 5
assert difference < 1e-4 and losses("broken")[-1] < losses("broken")[0] - 2
""",
    "3_speech": """
loud = np.flatnonzero(np.abs(samples) > 0.05) / rate
assert 0.4 < start < loud[0] and loud[-1] < end < len(samples) / rate - 0.2
assert (speech + padding + text).max() <= 2000 and clips.sum() == 550
assert curve("val/wer")[1][-1] < 0.1
assert sum(said == heard for said, heard in zip(references, transcripts)) >= 0.75 * len(references)
""",
    "4_your_own_task": """
assert curve("train/error")[0] == list(range(1, 301)) and curve("val/error")[1][-1] < 1.5
texts = data.tokenizer.decode(batch["input_ids"][0]).split("=")[:-1]
torch.testing.assert_close(module.predict(batch), torch.tensor([estimate(text) for text in texts]), atol=1e-2, rtol=0)
""",
}
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def check_tidy(notebook):
    outputs = outputs_of(notebook)
    assert [output for output in outputs if output.get("name") == "stderr" or output.output_type == "error"] == []
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert any("<table" in output.get("data", {}).get("text/html", "") for output in outputs)
    # A notebook shows a table's HTML. Its plain form folds a long path wherever the folder's name puts the edge.
    text = "\n".join(each.get("text") or each.data.get("text/html") or each.data["text/plain"] for each in outputs)
    assert not re.search(r"\r|\x1b|(?i:warning)|(?<![\w<])/\w+/", text)
    for cell in notebook.cells:
        lines = "".join(output.get("text", "") for output in cell.get("outputs", []))
        assert "Training  " not in lines, "A bar is one output that is replaced, not a stream of lines."
        assert sum("<progress" in str(output) for output in cell.get("outputs", [])) <= 1


@pytest.mark.slow
@each_notebook
def test_a_notebook_runs_offline_and_shows_what_it_claims(path, tmp_path):
    notebook = read(path)
    notebook.cells.append(nbformat.v4.new_code_cell(RESULTS[path.stem]))
    check_tidy(execute(notebook, tmp_path))


@pytest.mark.acceptance
def test_the_speech_notebook_fine_tunes_a_model_that_it_can_download(tmp_path):
    notebook = read(next(path for path in NOTEBOOKS if path.stem == "3_speech"))
    notebook.cells.append(nbformat.v4.new_code_cell('assert tuner.callback_metrics["val/wer"] < 0.2'))
    execute(notebook, tmp_path, with_hub=True)


@each_notebook
def test_the_committed_outputs_are_those_of_one_small_and_tidy_run(path):
    counts = [cell.execution_count for cell in read(path).cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert path.stat().st_size < 300_000
    check_tidy(read(path))


@each_notebook
def test_a_notebook_uses_only_the_public_interface_and_its_links_lead_somewhere(path):
    cells = read(path).cells
    code = "\n".join(cell.source for cell in cells if cell.cell_type == "code")
    assert re.findall(r".*lightning_llm.*", code) == ["import lightning_llm as llm"]
    assert set(re.findall(r"\bllm\.(\w+)", code)) <= set(lightning_llm.__all__)
    attributes = [node.attr for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Attribute)]
    assert not [name for name in attributes if name.startswith("_")]
    links = [link for cell in cells if cell.cell_type == "markdown" for link in re.findall(r"\]\((.*?)\)", cell.source)]
    assert links
    assert [link for link in links if not (path.parent / link).is_file()] == []
