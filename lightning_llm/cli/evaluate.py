"""`lightning-llm evaluate`."""

import argparse
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from lightning_llm.cli.terminal import loading_libraries, usable_device
from lightning_llm.errors import UserError, import_extra, one_line, require_positive, suggestion

Scores = list[dict[str, Any]]


def main(command: str, summary: str, arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(f"lightning-llm {command}", description=summary)
    parser.add_argument("models", metavar="RUN", nargs="+", help="Finished runs, exports, adapters or Hub names.")
    parser.add_argument("--tasks", nargs="+", required=True, help="Names of lm_eval's tasks, or their YAML files.")
    parser.add_argument("--include_path", help="A folder with more tasks.")
    parser.add_argument("--num_fewshot", type=int, help="Examples before each question. Default: the task's own.")
    parser.add_argument("--limit", type=int, help="Only this many questions of each task.")
    parser.add_argument("--batch_size", default="1", help="A number, or auto. Default: 1.")
    parser.add_argument(
        "--chat", action=argparse.BooleanOptionalAction, help="Use the chat template. Unset: if it is a chat model."
    )
    parser.add_argument("--dtype", default="auto", help="Such as float32 or bfloat16. Default: as it is stored.")
    parser.add_argument("--device", help="Such as cpu or cuda:1. Without it, a GPU if there is one.")
    parser.add_argument("--trust_remote_code", action="store_true", help="Allow the model's own code to run.")
    parser.add_argument("--confirm_run_unsafe_code", action="store_true", help="Allow a task to run generated code.")
    parser.add_argument("--json", action="store_true", help="Print the scores as JSON.")
    options = parser.parse_args(arguments)
    require_positive(limit=options.limit)

    with loading_libraries():
        manager_class = import_extra("lm_eval.tasks", "evaluate", "evaluate").TaskManager
        from datasets import config

        from lightning_llm.cli.tables import scores_table, show

    # datasets would report each load to a web server, that of a local file too.
    config.HF_UPDATE_DOWNLOAD_COUNTS = False
    options.device, names = usable_device(options.device), [name for each in options.tasks for name in each.split(",")]
    # Indexing the thousands of tasks that lm_eval brings takes longer than a small local one does.
    manager = manager_class(include_path=options.include_path, include_defaults=not all(map(_is_file, names)))
    tasks = [task for name in filter(None, names) for task in _tasks_named(name, manager)]
    with redirect_stdout(sys.stderr):
        by_model = {model: _evaluate(model, tasks, manager, options) for model in options.models}
    if options.json:
        print(json.dumps(by_model, indent=2))
    else:
        show(scores_table(by_model))


def _is_file(name: str) -> bool:
    return name.endswith((".yaml", ".yml"))


def _tasks_named(name: str, manager: Any) -> list[str]:
    if _is_file(name):
        if not (path := Path(name).expanduser()).is_file():
            raise UserError(f"The task file {name} does not exist.")
        return [str(path.absolute())]
    if not (found := manager.match_tasks([name])):
        raise UserError(f"lm_eval has no task {name}.{suggestion(name, manager.all_tasks)} A file must end in .yaml.")
    return list(found)


def _evaluate(name: str, tasks: list[str], manager: Any, options: argparse.Namespace) -> Scores:
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM

    from lightning_llm.cli.models import load
    from lightning_llm.console import say
    from lightning_llm.runtime.scores import store_scores

    loaded = load(name, options.device, dtype=options.dtype, trust_remote_code=options.trust_remote_code)
    chats = loaded.chats if options.chat is None else options.chat
    model = HFLM(loaded.model.eval(), "causal", tokenizer=loaded.tokenizer, batch_size=options.batch_size)
    settings = {key: getattr(options, key) for key in ("num_fewshot", "limit", "confirm_run_unsafe_code")}
    try:
        found = simple_evaluate(
            model, tasks=tasks, task_manager=manager, apply_chat_template=chats, log_samples=False, **settings
        )
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"lm_eval cannot evaluate {name}: {type(error).__name__}: {one_line(error)}") from error
    scores = list(_scores(found, chats, options.limit))
    if path := store_scores(Path(loaded.name).expanduser(), scores):
        say(f"The scores of {name} are in {path}.")
    return scores


def _scores(found: Mapping[str, Any], chats: bool, limit: int | None) -> Iterator[dict[str, Any]]:
    """lm_eval names a result `metric,filter`, and its standard error `metric_stderr,filter`."""
    for task, results in found["results"].items():
        numbers = {key.removesuffix(",none"): value for key, value in results.items() if "," in key}
        numbers = {name: float(value) for name, value in numbers.items() if not isinstance(value, str | list | dict)}
        shots = found["n-shot"].get(task)
        how = [*[f"{shots}-shot"] * (shots is not None), *["chat"] * chats, *[f"first {limit}"] * (limit is not None)]
        metrics = {name: value for name, value in numbers.items() if "_stderr" not in name}
        errors = {name.replace("_stderr", ""): value for name, value in numbers.items() if "_stderr" in name}
        yield {"task": task, "how": ", ".join(how), "metrics": metrics, "stderr": errors}
