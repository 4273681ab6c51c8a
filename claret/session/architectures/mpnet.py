"""MPNet: a RoBERTa whose scores have a bias for the distance between two tokens."""

from dataclasses import dataclass

from claret.session.architectures import bert, roberta
from claret.session.architectures.blocks import fixed, relative_bias
from claret.session.nn.layers import Embedding
from claret.session.nn.tensor import Tensor


@dataclass
class Config(bert.Config):
    vocab_size: int = 30527
    relative_attention_num_buckets: int = 32
    pad_token_id: int | None = fixed(1)
    type_vocab_size: int = fixed(0)
    classifier_dropout: float | None = fixed(None)


class Layer(bert.Layer):
    attention_names = "attn.q", "attn.k", "attn.v", "attn.o"
    norm_names = "attention.LayerNorm", "output.LayerNorm"


class MPNetModel(roberta.RobertaModel):
    prefix = "mpnet"
    layer_class = Layer

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.distances = Embedding(
            config.relative_attention_num_buckets, config.num_attention_heads, name="encoder.relative_attention_bias"
        )

    def score_bias(self, length: int) -> Tensor:
        """transformers reads 32 rows, however many the table has."""
        return relative_bias(self.distances, length, length, buckets=32, max_distance=128)


FAMILY = roberta.family("MPNet", Config, MPNetModel)
