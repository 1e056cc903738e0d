"""Continue a prompt without disturbing the run that the model belongs to."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.generation.streamers import BaseStreamer

from lightning_llm.errors import UserError, require_positive
from lightning_llm.images.processing import Images
from lightning_llm.modeling.loading.pretrained import position_limit
from lightning_llm.modeling.loading.vocabulary import stop_tokens
from lightning_llm.modeling.lockstep import is_sharded
from lightning_llm.modeling.state import evaluating, overridden, quiet, seeded
from lightning_llm.text.chat.conversations import Conversation
from lightning_llm.text.chat.messages import IMAGE, Message, UnusableConversation
from lightning_llm.text.chat.rendering import Renderer
from lightning_llm.text.chat.template import ChatTemplate

# Enough of a prompt's end to decide how the tokens after it are spelt.
_CONTEXT = 16


def complete(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompt: str | list[int], **options: Any
) -> str:
    """The text that follows `prompt`, a text or its ids, without its stop token. `options` are `continuation`'s."""
    stops = [*stop_tokens(model, tokenizer), *options.get("more_stops", ())]
    with quiet():
        ids = _encode(tokenizer, prompt, stops) if isinstance(prompt, str) else prompt
    text = _Text(tokenizer, ids, stops, options.pop("show", None))
    new = continuation(model, tokenizer, ids, **options, streamer=text if text.is_shown else None)
    return text.whole(new)


def continuation(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    ids: list[int],
    *,
    max_new_tokens: int,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
    more_stops: Sequence[int] = (),
    image_inputs: Mapping[str, torch.Tensor] | None = None,
    streamer: BaseStreamer | None = None,
) -> list[int]:
    """The ids that follow `ids`, with their stop token if they reach one. Temperature 0 is greedy.

    A model with a position limit stops there, and reads only the end of a prompt that would leave no room.
    """
    require_positive(max_new_tokens=max_new_tokens)
    if not temperature >= 0:
        raise UserError(f"temperature is {temperature}, but it must be zero (greedy) or above.")
    if not 0 < top_p <= 1:
        raise UserError(f"top_p is {top_p}, but it must be above 0 and at most 1.")
    stops = [*stop_tokens(model, tokenizer), *more_stops]
    if (limit := position_limit(model)) is not None:
        if len(ids) >= limit:
            ids = ids[-(limit - min(max_new_tokens, limit // 2)) :]
        max_new_tokens = min(max_new_tokens, limit - len(ids))
    # A head may have more rows than the tokenizer has tokens, and those cannot be decoded.
    spare = list(range(max(tokenizer.get_vocab().values()) + 1, model.config.get_text_config().vocab_size))
    sampling = {"do_sample": True, "temperature": float(temperature), "top_p": top_p, "top_k": 0}
    settings = GenerationConfig(
        max_new_tokens=max_new_tokens,
        eos_token_id=stops or None,
        pad_token_id=stops[0] if stops else None,
        suppress_tokens=spare or None,
        use_cache=True,
        remove_invalid_values=True,  # A sample of a model that has diverged must not end its run.
        **(sampling if temperature else {"do_sample": False}),
    )
    return _generate(model, ids, settings, seed, image_inputs or {}, streamer)


def reply(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    question: str,
    system: str | None = None,
    template_options: dict[str, Any] | None = None,
    shown: tuple[Images, Sequence[Any]] | None = None,
    history: Sequence[Message] = (),
    **sampling: Any,
) -> str:
    """The assistant's answer, up to the token that ends its turn. `sampling` is as for `complete`.

    `shown` is a processor and the images of the first question, which may be none. `history` is the turns so far.
    """
    renderer = Renderer(ChatTemplate(tokenizer, template_options, shown and shown[0].token))
    first, *later = [*history, {"role": "user", "content": question}]
    if shown and IMAGE not in first["content"]:
        first = first | {"content": IMAGE * len(shown[1]) + first["content"]}
    messages = [*[{"role": "system", "content": system}] * (system is not None), first, *later]
    try:
        ids = renderer.prompt_ids(Conversation(messages, []))
    except UnusableConversation as error:
        raise UserError(f"The prompt cannot be rendered: {error.outcome.detail}.") from error
    if shown:
        ids = shown[0].opening(ids) + ids
    if shown and shown[1]:
        ids = shown[0].expanded(ids, shown[1])
        sampling["image_inputs"] = shown[0].inputs(shown[1], torch.tensor([ids]))
    return complete(model, tokenizer, ids, more_stops=renderer.template.end_ids(), **sampling)


class _Text(BaseStreamer):
    """The text of a continuation. `show` gets each new stretch of it as soon as its characters are whole."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        prompt: list[int],
        stops: list[int],
        show: Callable[[str], None] | None,
    ) -> None:
        self._tokenizer, self._context, self._stops, self._show = tokenizer, prompt[-_CONTEXT:], stops, show
        self._new: list[int] | None = None
        self._shown = 0
        self.is_shown = show is not None

    def put(self, value: Any) -> None:
        """transformers passes the prompt first."""
        self._new = [] if self._new is None else [*self._new, *value.tolist()]
        self._pass_on(self.whole(self._new).rstrip("\ufffd"))

    def end(self) -> None:
        self._pass_on(self.whole(self._new or []))

    def whole(self, new: list[int]) -> str:
        return _decode_after(self._tokenizer, self._context, new[:-1] if new and new[-1] in self._stops else new)

    def _pass_on(self, text: str) -> None:
        if self._show is not None and len(text) > self._shown:
            self._show(text[self._shown :])
            self._shown = len(text)


def _encode(tokenizer: PreTrainedTokenizerBase, prompt: str, stops: list[int]) -> list[int]:
    ids: list[int] = tokenizer.encode(prompt)
    # An EOS that the tokenizer appends would end the very text that is to be continued.
    if ids[-1:] == [tokenizer.eos_token_id] and not prompt.endswith(str(tokenizer.eos_token)):
        ids.pop()
    if ids:
        return ids
    # In a packed corpus each document follows an EOS, so that serves where there is no BOS.
    for start in (tokenizer.bos_token_id, tokenizer.eos_token_id, *stops):
        if isinstance(start, int):
            return [start]
    raise UserError("The prompt is empty, and the tokenizer has no BOS or EOS token to start from. Give a prompt.")


def _generate(
    model: Any, ids: list[int], settings: GenerationConfig, seed: int, more: Mapping[str, torch.Tensor], streamer: Any
) -> list[int]:
    inputs = torch.tensor([ids], device=model.device)
    # transformers fills every unset option from the model's own generation config, such as a repetition penalty.
    owners = [module for module in model.modules() if "generation_config" in vars(module)]
    ours = overridden((owner, "generation_config", settings) for owner in owners)
    with ours, evaluating(model), seeded(seed, model.device), quiet(), torch.no_grad():
        prompt = {"input_ids": inputs, "attention_mask": torch.ones_like(inputs)}
        prompt |= {name: value.to(model.device) for name, value in more.items()}
        output = model.generate(**prompt, generation_config=settings, synced_gpus=is_sharded(model), streamer=streamer)
    new: list[int] = output[0, len(ids) :].tolist()
    return new


def _decode_after(tokenizer: PreTrainedTokenizerBase, prompt: list[int], new: list[int]) -> str:
    """Decoded alone, a continuation would lose its leading space under SentencePiece."""
    before, whole, alone = (
        str(tokenizer.decode(ids, clean_up_tokenization_spaces=False)) for ids in (prompt, prompt + new, new)
    )
    return whole.removeprefix(before) if whole.startswith(before) else alone
