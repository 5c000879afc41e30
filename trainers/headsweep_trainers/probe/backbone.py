"""A Hugging Face model that returns each layer's pooled output for texts or image paths."""

import os
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from headsweep import InputError
from headsweep_trainers.probe.images import PixelRange, open_image

VERSION = 1
"""The version of this module's outputs, which is part of the feature cache key."""
TOKENS_PER_BATCH = 2048
IMAGES_PER_BATCH = 16


class Backbone(nn.Module):
    def __init__(
        self,
        name: str,
        revision: str,
        kind: str,
        max_length: int,
        crop: bool,
        pixel_range: PixelRange = None,
        rules: int = 1,
    ) -> None:
        """Load the model `name`. `rules` defaults to 1, the preprocessing version of checkpoints that omit it."""
        super().__init__()
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.kind = kind
        options = {"trust_remote_code": False} | ({} if os.path.isdir(name) else {"revision": revision})
        try:
            model, loading_info = transformers.AutoModel.from_pretrained(
                name, dtype=torch.float32, output_loading_info=True, **options
            )
            # CLIP has both a text encoder and a vision encoder.
            encoder = getattr(model, "text_model" if kind == "text" else "vision_model", model)
            self.model = encoder.get_encoder() if getattr(encoder.config, "is_encoder_decoder", False) else encoder
            if self.model.main_input_name != ("input_ids" if kind == "text" else "pixel_values"):
                raise ValueError(f"the model does not accept {kind} inputs.")
            preprocessor_class = transformers.AutoTokenizer if kind == "text" else transformers.AutoImageProcessor
            self._preprocessor = preprocessor_class.from_pretrained(name, **options)
        except (OSError, ValueError, ImportError) as error:
            needs_remote_code = "trust_remote_code" in str(error)
            cause = "it requires trust_remote_code, which is disabled." if needs_remote_code else str(error).strip()
            raise InputError(f"data.backbone: {name} can't be used: {cause.splitlines()[0]}") from None
        missing_keys = loading_info["missing_keys"]
        if missing := sorted(key for key in missing_keys if "pooler" not in key and "mask_token" not in key):
            raise InputError(
                f"data.backbone: {name} has no weights for {missing[0]}, so it would be randomly initialised."
            )
        if kind == "text":
            self._preprocessor.pad_token = self._preprocessor.pad_token or self._preprocessor.eos_token
            self._preprocessor.padding_side = "right"
            self._max_length = min(max_length, self._preprocessor.model_max_length)
        elif not crop:
            _disable_cropping(self._preprocessor)
        self.eval()
        self._pixel_range, self._summary_source = pixel_range, "first"
        if rules > 1:
            if hasattr(self.model.config, "mask_ratio"):  # ViT-MAE masks random patches even in eval mode.
                self.model.config.mask_ratio = 0.0
            has_pooler = not any("pooler" in key for key in missing_keys)
            self._summary_source = self._detect_summary_source(has_pooler)

    @torch.no_grad()
    def _detect_summary_source(self, has_pooler: bool) -> str:
        """Return the source of the `cls` output: the `first` or `last` token, the `pooler`, or the token `mean`."""
        if self.kind == "text":
            # In a decoder, the first token's state does not depend on later tokens.
            states = self.model(torch.tensor([[1, 2], [1, 3]]), attention_mask=torch.ones(2, 2, dtype=torch.long))
            first_state, second_state = states.last_hidden_state[:, 0]
            return "last" if torch.allclose(first_state, second_state, rtol=0, atol=1e-6) else "first"
        has_class_token = any(re.search("cls_token|class_embedding", name) for name, _ in self.model.named_parameters())
        if has_class_token and not getattr(self.model.config, "use_mean_pooling", False):
            return "first"
        return "pooler" if has_pooler else "mean"

    def forward(self, inputs: Sequence[str]) -> dict[str, Tensor]:
        """Return a (len(inputs), width) tensor for each output name, such as `3/mean` (layer 3, mean pooling).

        Texts are batched by token count to reduce padding.
        """
        tokens = self._tokenize_texts(inputs) if self.kind == "text" else []
        order = sorted(range(len(inputs)), key=lambda row: -len(tokens[row]) if tokens else 0)
        device, pieces, start = self.model.device, [], 0
        while start < len(order):
            size = max(TOKENS_PER_BATCH // len(tokens[order[start]]), 1) if tokens else IMAGES_PER_BATCH
            rows, start = order[start : start + size], start + size
            batch = self._pad_tokens([tokens[x] for x in rows]) if tokens else self.read([inputs[x] for x in rows])
            pieces.append(self.compute_pooled_outputs(*(tensor.to(device) for tensor in batch.values())))
        inverse_order = torch.tensor(order).argsort()
        return {name: torch.cat([piece[name] for piece in pieces])[inverse_order] for name in pieces[0]}

    def read(self, inputs: Sequence[Any]) -> dict[str, Tensor]:
        """Convert `inputs` to the arguments of `compute_pooled_outputs`."""
        if self.kind == "text":
            return self._pad_tokens(self._tokenize_texts(inputs))
        images = [open_image(source, self._pixel_range) for source in inputs]
        if getattr(self._preprocessor, "crop_pct", None) == 1:
            images = [image.resize([self._preprocessor.size["shortest_edge"]] * 2) for image in images]
        return {"pixel_values": self._preprocessor(images, return_tensors="pt")["pixel_values"]}

    def compute_pooled_outputs(self, values: Tensor, mask: Tensor | None = None) -> dict[str, Tensor]:
        output = self.model(values, output_hidden_states=True, **({} if mask is None else {"attention_mask": mask}))
        pooled = {}
        # `last_hidden_state` replaces `hidden_states[-1]`, because it includes the model's final normalisation.
        for layer, state in enumerate([*output.hidden_states[:-1], output.last_hidden_state]):
            if state.ndim == 4:  # A convolutional feature map has shape (B, C, h, w).
                pooled[f"{layer}/mean"] = state.mean((2, 3))
                continue
            weights = torch.ones_like(state[..., :1]) if mask is None else mask[..., None].to(state.dtype)
            mean = (state * weights).sum(1) / weights.sum(1)
            summary = state[:, 0] if self._summary_source == "first" else mean
            if self._summary_source == "last":  # Padding is on the right.
                summary = state.gather(1, (weights.sum(1, keepdim=True).long() - 1).expand(-1, 1, state.shape[2]))[:, 0]
            elif self._summary_source == "pooler" and layer == len(output.hidden_states) - 1:
                summary = pooler_output if (pooler_output := output.get("pooler_output")) is not None else mean
            pooled |= {f"{layer}/cls": summary, f"{layer}/mean": mean}
        return pooled

    def _tokenize_texts(self, texts: Sequence[str]) -> list[list[int]]:
        return self._preprocessor(list(map(str, texts)), truncation=True, max_length=self._max_length)["input_ids"]

    def _pad_tokens(self, tokens: list[list[int]]) -> dict[str, Tensor]:
        batch = self._preprocessor.pad({"input_ids": tokens}, return_attention_mask=True, return_tensors="pt")
        return {name: batch[name] for name in ("input_ids", "attention_mask")}


def _disable_cropping(processor: Any) -> None:
    if getattr(processor, "do_center_crop", False):
        processor.size, processor.do_center_crop = processor.crop_size, False
    # ResNet's processor crops by the ratio `crop_pct` after resizing, and a ratio of 1 disables that crop.
    elif getattr(processor, "crop_pct", None):
        processor.crop_pct = 1.0
