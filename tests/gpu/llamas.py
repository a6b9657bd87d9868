"""The Llamas that the benchmark for GPUs trains. This file does not need PyTorch."""

from __future__ import annotations

from dataclasses import dataclass

MICROBATCHES = 4
ROPE_BASE = 500_000


@dataclass(frozen=True)
class Llama:
    """With a tied head. A microbatch is `rows` texts of `length` tokens."""

    layers: int
    width: int
    inner_width: int
    heads: int
    key_heads: int
    vocabulary: int
    rows: int
    length: int

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    @property
    def tokens_per_step(self) -> int:
        return MICROBATCHES * self.rows * self.length

    def projections(self) -> dict[str, tuple[int, int]]:
        """Each block's, with their outputs and inputs."""
        keys = self.key_heads * self.head_width
        return {
            "self_attn.q_proj": (self.width, self.width),
            "self_attn.k_proj": (keys, self.width),
            "self_attn.v_proj": (keys, self.width),
            "self_attn.o_proj": (self.width, self.width),
            "mlp.gate_proj": (self.inner_width, self.width),
            "mlp.up_proj": (self.inner_width, self.width),
            "mlp.down_proj": (self.width, self.inner_width),
        }

    def shapes(self) -> dict[str, tuple[int, ...]]:
        norms = {f"{name}_layernorm": (self.width,) for name in ("input", "post_attention")}
        block: dict[str, tuple[int, ...]] = {**self.projections(), **norms}
        return {
            "model.embed_tokens.weight": (self.vocabulary, self.width),
            "model.norm.weight": (self.width,),
            **{
                f"model.layers.{layer}.{name}.weight": shape
                for layer in range(self.layers)
                for name, shape in block.items()
            },
        }

    def config(self) -> dict[str, object]:
        return {
            "model_type": "llama",
            "num_hidden_layers": self.layers,
            "hidden_size": self.width,
            "intermediate_size": self.inner_width,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.key_heads,
            "vocab_size": self.vocabulary,
            "max_position_embeddings": self.length,
            "rope_theta": ROPE_BASE,
            "tie_word_embeddings": True,
        }


LLAMAS = {
    "llama-1b": Llama(16, 2048, 8192, 32, 8, vocabulary=128_256, rows=4, length=2048),
    "tiny": Llama(1, 16, 32, 2, 1, vocabulary=256, rows=1, length=128),
}
