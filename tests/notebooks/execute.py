"""Runs a notebook. `python -m tests.notebooks.execute [NOTEBOOK...]` rewrites the outputs that are committed."""

import os
import re
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))


def read(path):
    return nbformat.read(path, as_version=4)


def execute(notebook, folder, with_hub=False):
    """With an empty cache. All that it writes goes into `folder`, whose name its outputs then lack."""
    own = {"TMPDIR": str(folder), "LIGHTNING_LLM_CACHE": str(folder / "cache")}
    own |= {} if with_hub else {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(folder / "hub")}
    environment = os.environ | own | {"GLOO_SOCKET_IFNAME": "lo"}
    client = NotebookClient(notebook, timeout=600 if with_hub else 280, record_timing=False, store_widget_state=False)
    client.execute(cwd=folder, env=environment)
    notebook.metadata.language_info = {"name": "python"}
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        cell.outputs = _joined(cell.outputs)
    return nbformat.reads(re.sub(re.escape(str(folder)) + r"/(tmp\w+/)?", "", nbformat.writes(notebook)), as_version=4)


def outputs_of(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def _joined(outputs):
    """As Jupyter saves them: consecutive lines are one output. A bar that has gone leaves none."""
    joined = []
    for output in outputs:
        if joined and output.output_type == "stream" and joined[-1].get("name") == output.name:
            joined[-1].text += output.text
        elif output.get("data") != {"text/plain": ""}:
            joined.append(output)
    return joined


if __name__ == "__main__":
    for path in sys.argv[1:] or NOTEBOOKS:
        with tempfile.TemporaryDirectory() as scratch:
            nbformat.write(execute(read(path), Path(scratch).resolve(), with_hub=True), path)
