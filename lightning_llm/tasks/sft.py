"""Supervised fine-tuning, on text or with images."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from lightning_llm.compat.jsonargparse import Unpack
from lightning_llm.core.datamodule.chat import ChatDataModule, labels_of
from lightning_llm.core.descriptions import ModelInfo
from lightning_llm.core.module.answer_metrics import AnswerMetrics
from lightning_llm.core.module.distillation import use_teacher
from lightning_llm.core.module.metrics import Sums, by_record
from lightning_llm.core.module.rewards import Functions, Rewards
from lightning_llm.core.module.task import TaskModule
from lightning_llm.core.options import ChatDataOptions, Inputs, ModuleOptions, TokenizerChoice
from lightning_llm.data.dataset import Batch
from lightning_llm.data.encoding import UNHASHED, Columns, Encoder
from lightning_llm.errors import UserError, require_positive
from lightning_llm.images.conversations import IMAGE_COLUMNS, ImageEncoder, ImageOptions, model_inputs
from lightning_llm.images.processing import Images
from lightning_llm.images.reading import MAX_PIXELS
from lightning_llm.images.settings import ImageSettings
from lightning_llm.modeling.packed.image_text import Freezing
from lightning_llm.runtime.checkpoint_state import is_plain
from lightning_llm.runtime.strategies import sharding_weights
from lightning_llm.text.chat.examples import ConversationEncoder, TruncationMode


class SFTDataModule(ChatDataModule):
    """Conversations in any common shape, with the loss on the assistant's turns and their end tokens.

    Args:
        train: A file, folder, glob, URL, `Source`, `Dataset` or `DataFrame`, or a list of them or of records.
        truncation_mode: What becomes of a conversation above `max_length`: `keep_start`, `keep_end` or `drop`.
        mask_prompt: Train only on the assistant's turns. Off, train on every token.
        last_turn_only: Train only on the last of the assistant's turns.
        processor: For images: a Hub name, a folder, or the content of a `processor_config.json` as a dict.
            Default: that of a model which cannot load without its vision tower.
        image_processor_kwargs: Settings of its image processor to change, such as `do_image_splitting`.
        tokens_per_image: Each `<image>` becomes this many image tokens. Default: whatever the processor makes of it.
        image_tags: A CSV file beside each data file, such as `{stem}.csv`, whose row i names the image of record i.
        image_path: The path of an image, from the data file's folder, with `{tag}` for what a record or a row says.
        max_image_pixels: A record with a larger image is left out, before the image is decoded.
    """

    batch_kind = "conversations"

    def __init__(
        self,
        train: Inputs | None = None,
        *,
        truncation_mode: TruncationMode = "keep_start",
        mask_prompt: bool = True,
        last_turn_only: bool = False,
        processor: dict[str, Any] | str | Path | ProcessorMixin | None = None,
        image_processor_kwargs: dict[str, Any] | None = None,
        tokens_per_image: int | None = None,
        image_tags: str | None = None,
        image_path: str = "{tag}",
        max_image_pixels: int = MAX_PIXELS,
        **kwargs: Unpack[ChatDataOptions],
    ) -> None:
        super().__init__(train, truncation_mode=truncation_mode, **kwargs)
        if last_turn_only and not mask_prompt:
            raise UserError("last_turn_only is on, but mask_prompt is off, which trains on everything. Change one.")
        self.mask_prompt = mask_prompt
        self.last_turn_only = last_turn_only
        options = ImageOptions(tokens_per_image, image_tags, image_path, max_image_pixels)
        self._image_settings = ImageSettings(processor, image_processor_kwargs or {}, options)
        self._keeps_questions = False

    @property
    def images(self) -> Images | None:
        """The processor, with the data's tokenizer. None for text alone."""
        return self._image_settings.images(self.tokenizer)

    def meet(self, model: ModelInfo) -> None:
        asks = self._keeps_questions or bool(model.settings.get("asks_questions"))
        if self._image_settings.default_to(model.settings.get("processor")) or asks != self._keeps_questions:
            self._keeps_questions = asks
            self.forget()
        if not self._image_settings.has_processor:
            super().meet(model)

    def make_tokenizer(self, given: TokenizerChoice) -> PreTrainedTokenizerBase:
        return super().make_tokenizer(self._image_settings.tokenizer(given))

    def make_encoder(self, training: bool) -> Encoder:
        options = replace(self.chat_options(), keeps_questions=self._keeps_questions)
        settings = options, self.mask_prompt, self.last_turn_only
        if (images := self.images) is None:
            return ConversationEncoder(self.tokenizer, *settings)
        return ImageEncoder(images, self._image_settings.options, *settings)

    def expand(self, stored: Columns) -> Columns:
        others = {name: values for name, values in stored.items() if name != "trained"}
        return others | {"labels": labels_of(stored["input_ids"], stored["trained"])}

    def collate(self, records: list[Columns]) -> Batch:
        apart = (UNHASHED, *(() if (images := self.images) is None else IMAGE_COLUMNS))
        batch = super().collate([{name: each[name] for name in each if name not in apart} for each in records])
        if UNHASHED in records[0] and not self.collating.training:
            batch["records"] = [record[UNHASHED].tobytes() for record in records]
        if images is not None:
            batch["images"] = [model_inputs(r, images, self._image_settings.options.max_image_pixels) for r in records]
        return batch

    def resume_settings(self) -> dict[str, Any]:
        return super().resume_settings() | self._image_settings.resume_settings(self.images)


class SFTModule(TaskModule):
    """Next-token prediction on the labelled tokens of conversations. Logs `loss` and `mean_token_accuracy`.

    The default `learning_rate` is 2e-5, or 2e-4 with `lora`.

    Args:
        model: A Hub name, a folder or a model object to start from. It may be a LoRA adapter, or see images.
        val_metrics: Functions or their import paths, called as GRPO's rewards are, that judge the greedy answer to the
            last question of each conversation of `val` and `test`. Each is logged under its name.
        val_max_new_tokens: The longest such answer.
        freeze_language_model: Of an image-text model: leave the language model and its head as they are.
        freeze_vision_tower: Of an image-text model: leave the image encoder as it is. The projector always trains.
        teacher: A Hub name or a folder: a frozen model with the same vocabulary, whose predictions are learnt too.
        teacher_kwargs: As `model_kwargs`, for the teacher. Default: `model_kwargs` without `revision`.
        distillation_weight: The share of the loss that is the KL from the teacher. The rest is cross-entropy.
        distillation_temperature: Softens both models' predictions for the KL, which is multiplied by its square.
    """

    batch_kinds = ("conversations", "documents")
    default_learning_rates = (2e-5, 2e-4)
    learns_to_chat = True
    sees_images = True

    def __init__(
        self,
        model: str | Path | PreTrainedModel | None = None,
        *,
        val_metrics: Functions = None,
        val_max_new_tokens: int = 256,
        freeze_language_model: bool = False,
        freeze_vision_tower: bool = False,
        teacher: str | Path | None = None,
        teacher_kwargs: dict[str, Any] | None = None,
        distillation_weight: float = 0.4,
        distillation_temperature: float = 1.0,
        **kwargs: Unpack[ModuleOptions],
    ) -> None:
        self._freezing = Freezing(freeze_language_model, freeze_vision_tower)
        self._metrics = Rewards(val_metrics, option="val_metrics")
        # Lightning deep-copies this frame's arguments, and a function may hold a client or a model.
        val_metrics = val_metrics if is_plain(val_metrics) else None
        super().__init__(model, **kwargs)
        require_positive(val_max_new_tokens=val_max_new_tokens)
        self._longest_answer = val_max_new_tokens
        self._answers: AnswerMetrics | None = None
        self._teaching = use_teacher(self, teacher, teacher_kwargs, distillation_weight, distillation_temperature)

    @by_record
    def compute_loss(self, batch: Any) -> Sums:
        sums = self.packed.loss_with_metrics(batch, accuracy="mean_token_accuracy", **self._teaching)
        if not self._metrics.names or self.trainer.training:
            return sums
        self._answers = self._answers or AnswerMetrics(self, self._metrics, self._longest_answer)
        return self._answers.added_to(sums, batch)

    def configure_model(self) -> None:
        super().configure_model()
        if self._metrics.names and self.data_info.images is not None and sharding_weights(self.trainer):
            raise UserError("val_metrics cannot show images to a model whose weights are sharded. Use ddp or ZeRO-2.")

    def settings_for_data(self) -> dict[str, Any]:
        return super().settings_for_data() | {"asks_questions": bool(self._metrics.names)}

    def forget_paths(self) -> None:
        super().forget_paths()
        self._answers = None

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """Give `val_metrics` again: a checkpoint may not choose what is imported and called."""
        return super().load_from_checkpoint(checkpoint_path, *args, **{"val_metrics": None} | kwargs)

    def lora_settings(self, lora: bool | dict[str, Any] | None) -> dict[str, Any] | None:
        return self._freezing.limit_adapter(super().lora_settings(lora))

    def freeze_weights(self, model: PreTrainedModel) -> None:
        self._freezing.apply(model, has_lora=self.hparams["lora"] is not None)

    def resume_settings(self) -> dict[str, Any]:
        return self._freezing._asdict()
