"""A transformer decoder over the sequence `X`, conditioned on the denoising step `opt_step` and on `Z`."""

import math
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn


class GenCondRegressor(nn.Module, ABC):
    """The network of a conditional generative model, such as flow matching or diffusion."""

    def __init__(self, in_dim: int, out_dim: int, cond_dim: int) -> None:
        super().__init__()
        self.in_dim, self.out_dim, self.cond_dim = in_dim, out_dim, cond_dim

    @abstractmethod
    def forward(self, X: Tensor, opt_step: Tensor | float, Z: Tensor) -> Tensor: ...


class CondTransformerRegressor(GenCondRegressor):
    self_att_mask: Tensor | None
    cross_att_mask: Tensor | None

    def __init__(
        self,
        in_dim: int,
        out_dim: int,
        cond_dim: int,
        in_horizon: int,
        cond_horizon: int,
        num_layers: int = 6,
        num_attention_heads: int = 6,
        embedding_dim: int = 768,
        p_drop_emb: float = 0.1,
        p_drop_attn: float = 0.1,
        causal_attn: bool = False,
        num_cond_layers: int = 0,
        norm_first: bool = False,
    ) -> None:
        """Build the network. `in_horizon` and `cond_horizon` are maximum lengths. `norm_first` selects pre-norm."""
        super().__init__(in_dim, out_dim, cond_dim)
        validate_embedding_dim(embedding_dim, num_attention_heads)
        self.in_horizon, self.cond_horizon, self.causal_attn = in_horizon, cond_horizon, causal_attn
        width = embedding_dim
        layer_options: dict[str, Any] = {
            "d_model": width,
            "nhead": num_attention_heads,
            "dim_feedforward": 4 * width,
            "dropout": p_drop_attn,
            "activation": "gelu",
            "batch_first": True,
            "norm_first": norm_first,
        }
        self.input_emb = nn.Linear(in_dim, width)
        self.cond_emb = nn.Linear(cond_dim, width)
        self.pos_emb = nn.Parameter(torch.empty(1, in_horizon, width))
        self.cond_pos_emb = nn.Parameter(torch.empty(1, cond_horizon + 1, width))
        self.drop = nn.Dropout(p_drop_emb)
        self.encoder: nn.Module = (
            nn.TransformerEncoder(
                nn.TransformerEncoderLayer(**layer_options), num_cond_layers, enable_nested_tensor=False
            )
            if num_cond_layers
            else nn.Sequential(nn.Linear(width, 4 * width), nn.Mish(), nn.Linear(4 * width, width))
        )
        self.decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(**layer_options), num_layers)
        self.layer_norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, out_dim)
        # Position t attends to `X` up to index t and to the encoder memory up to index t + 1,
        # because memory index 0 holds the embedding of `opt_step`.
        self.register_buffer("self_att_mask", _build_causal_mask(in_horizon, in_horizon, 0) if causal_attn else None)
        self.register_buffer(
            "cross_att_mask", _build_causal_mask(in_horizon, cond_horizon + 1, 1) if causal_attn else None
        )
        for name, weight in self.named_parameters():
            if weight.ndim > 1:
                nn.init.normal_(weight, std=0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(weight)

    def forward(self, X: Tensor, opt_step: Tensor | float, Z: Tensor) -> Tensor:
        """Map `X` (B, Tx, in_dim), `opt_step` (a scalar or (B,)) and `Z` (B, Tz, cond_dim) to (B, Tx, out_dim).

        Multiply a flow time in [0, 1] by at least 100 before passing it as `opt_step`.
        """
        _validate_input("X", X, X.size(0), self.in_horizon, self.in_dim)
        _validate_input("Z", Z, X.size(0), self.cond_horizon, self.cond_dim)
        length, memory_length = X.shape[1], Z.shape[1] + 1
        memory = torch.cat([self._embed_step(opt_step, X.size(0)), self.cond_emb(Z)], 1)
        memory = self.drop(memory + self.cond_pos_emb[:, :memory_length])
        if self.causal_attn and isinstance(self.encoder, nn.TransformerEncoder):
            # Without a mask, the encoder would leak later `Z` into the memory that earlier positions attend to.
            mask = _build_causal_mask(memory_length, memory_length, 0, memory.device).to(memory.dtype)
            memory = self.encoder(memory, mask, is_causal=True)
        else:
            memory = self.encoder(memory)
        target = self.drop(self.input_emb(X) + self.pos_emb[:, :length])
        masks = {}
        if self.self_att_mask is not None and self.cross_att_mask is not None:
            masks = {
                "tgt_mask": self.self_att_mask[:length, :length],
                "memory_mask": self.cross_att_mask[:length, :memory_length],
            }
        return self.head(self.layer_norm(self.decoder(target, memory, **masks, tgt_is_causal=self.causal_attn)))

    def get_optim_groups(self, weight_decay: float = 1e-3) -> list[dict[str, Any]]:
        """Return two optimizer parameter groups, the first with `weight_decay` and the second without.

        The first has the linear and attention matrices. The second has biases, layer norms and position embeddings.
        """
        weights = [weight for _, weight in sorted(self.named_parameters())]
        return [
            {"params": [weight for weight in weights if weight.ndim == 2], "weight_decay": weight_decay},
            {"params": [weight for weight in weights if weight.ndim != 2], "weight_decay": 0.0},
        ]

    def configure_optimizers(
        self,
        learning_rate: float = 1e-4,
        weight_decay: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.95),
    ) -> torch.optim.AdamW:
        return torch.optim.AdamW(self.get_optim_groups(weight_decay), learning_rate, betas, fused=True)

    def _embed_step(self, opt_step: Tensor | float, batch_size: int) -> Tensor:
        """Embed `opt_step` as (B, 1, E). The angles are fp32, because bf16 would round adjacent steps to one value."""
        device, half_width = self.pos_emb.device, self.pos_emb.shape[2] // 2
        steps = torch.as_tensor(opt_step, dtype=torch.float32, device=device).reshape(-1, 1)
        if steps.size(0) != 1 and steps.size(0) != batch_size:
            raise ValueError(f"opt_step must be a number or have shape ({batch_size},), but has {len(steps)} values")
        frequencies = torch.exp(torch.arange(half_width, device=device) * (-math.log(10000) / max(half_width - 1, 1)))
        angles = steps * frequencies
        return torch.cat([angles.sin(), angles.cos()], 1).to(self.pos_emb.dtype).expand(batch_size, -1)[:, None]


def validate_embedding_dim(embedding_dim: int, head_count: int) -> None:
    if embedding_dim % 2 or embedding_dim % head_count:
        raise ValueError(
            f"embedding_dim ({embedding_dim}) must be even and a multiple of num_attention_heads ({head_count})."
        )


def _validate_input(name: str, tensor: Tensor, batch_size: int, horizon: int, dim: int) -> None:
    if tensor.ndim != 3 or tensor.size(0) != batch_size or tensor.shape[1] > horizon or tensor.shape[2] != dim:
        raise ValueError(
            f"{name} must have shape ({batch_size}, at most {horizon}, {dim}), but has {tuple(tensor.shape)}"
        )


def _build_causal_mask(row_count: int, column_count: int, lookahead: int, device: torch.device | None = None) -> Tensor:
    return torch.full((row_count, column_count), -torch.inf, device=device).triu(lookahead + 1)
