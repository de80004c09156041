"""Tiny models whose forward pass gives their loss, each with a batch of its inputs. None of them drops anything."""

import torch
import transformers
from torch import nn
from torch.nn import functional

SAMPLES, TOKENS, WORDS = 8, 7, 30
SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
TEXT = SMALL | {"vocab_size": WORDS, "initializer_range": 0.3}
BERT = TEXT | {"max_position_embeddings": 12, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
DECODER = TEXT | {"num_attention_heads": 4, "num_key_value_heads": 2, "use_cache": False}
VISION = SMALL | {"image_size": 8, "patch_size": 4}


class OwnLoss(nn.Module):
    def __init__(self, model, names, **options):
        super().__init__()
        self.model, self.names, self.options = model, list(names), options

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)), **self.options).loss


def sentences(padding=0):
    mask = torch.arange(TOKENS) < torch.randint(3, TOKENS + 1, (SAMPLES, 1))
    return {"input_ids": torch.randint(3, WORDS, mask.shape).where(mask, padding), "attention_mask": mask.long()}


def of_transformers(kind, config, labels, padding=0):
    """`labels` makes the further inputs from the sentences."""

    def make():
        data = sentences(padding)
        data |= labels(data)
        return OwnLoss(getattr(transformers, kind)(getattr(transformers, kind).config_class(**config)), data), data

    return make


def classes(_):
    return {"labels": torch.randint(2, (SAMPLES,))}


def words(data):
    return {"labels": data["input_ids"].where(data["attention_mask"] == 1, -100)}


def every_word(data):
    """Padded places count too, so the padding's row would have a gradient."""
    return {"labels": torch.randint(WORDS, data["input_ids"].shape)}


def answers(_):
    return {"start_positions": torch.randint(9, (SAMPLES,)), "end_positions": torch.randint(9, (SAMPLES,))}


def clip():
    text = TEXT | {"eos_token_id": 2, "bos_token_id": 1}
    config = transformers.CLIPConfig(text_config=text, vision_config=VISION, projection_dim=8)
    data = sentences() | {"pixel_values": torch.randn(SAMPLES, 3, 8, 8)}
    return OwnLoss(transformers.CLIPModel(config), data, return_loss=True), data


def mae():
    decoder = {f"decoder_{name}": value for name, value in SMALL.items()}
    config = transformers.ViTMAEConfig(**VISION | {"patch_size": 2}, **decoder, norm_pix_loss=True)
    data = {"pixel_values": torch.randn(SAMPLES, 3, 8, 8), "noise": torch.rand(SAMPLES, 16)}
    return OwnLoss(transformers.ViTMAEForPreTraining(config), data), data


class Encoder(nn.Module):
    """PyTorch's own layers, with masks of booleans."""

    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, 16), nn.Linear(16, 1)
        self.layer = nn.TransformerEncoderLayer(16, 2, 24, dropout=0, activation="gelu", batch_first=True)
        self.pool = nn.MultiheadAttention(16, 2, batch_first=True)

    def forward(self, ids, is_padding, targets):
        later = torch.ones(TOKENS, TOKENS, dtype=torch.bool).triu(1)
        tokens = self.layer(self.words(ids), later, is_padding)
        pooled, _ = self.pool(tokens[:, :1], tokens, tokens, key_padding_mask=is_padding)
        return functional.binary_cross_entropy_with_logits(self.head(pooled[:, 0]).squeeze(-1), targets)


def encoder():
    ids, mask = sentences().values()
    return Encoder(), {"ids": ids, "is_padding": mask == 0, "targets": torch.rand(SAMPLES).round()}


class Indexing(nn.Module):
    """Reads, writes and sorts at places that come from the data and from the weights."""

    def __init__(self):
        super().__init__()
        self.layer, self.codes = nn.Linear(6, 6), nn.Embedding(5, 6)

    def forward(self, x, ids, labels):
        rows, batch = self.layer(x), torch.arange(x.shape[0])
        nearest = self.codes((rows.unsqueeze(2) - self.codes.weight).square().sum(-1).argmin(-1))
        hashed = self.codes((ids * 40_000_003 + 1) % 5) + self.codes(ids // 7)
        places = (ids % TOKENS).unsqueeze(-1).expand(-1, -1, 6)
        best, order = rows.topk(2, dim=1)
        terms = [
            torch.einsum("bti,bsi->bts", rows, nearest).tril().logsumexp(-1),
            rows.gather(1, places) * hashed,
            torch.zeros_like(rows).scatter_add(1, places, rows).square(),
            rows.scatter(1, order, best * 3).square(),
            rows[batch, labels].square() * (ids > 9).long().cumsum(1)[:, 1:],
            rows.sort(-1).values * x,
            rows[:, 0] * functional.one_hot(labels, 6),
            functional.cross_entropy(
                rows[:, 1].masked_fill(labels[:, None] == torch.arange(6) + 1, -torch.inf), labels
            ),
        ]
        return sum(term.mean() for term in terms)


def indexing():
    data = {"x": torch.randn(SAMPLES, TOKENS, 6), "ids": torch.randint(WORDS, (SAMPLES, TOKENS))}
    return Indexing(), data | {"labels": torch.randint(6, (SAMPLES,))}


DISTILBERT = {"vocab_size": WORDS, "dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 24, "initializer_range": 0.3}
DISTILBERT |= {"dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0}
GPT2 = {"vocab_size": WORDS, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 12, "initializer_range": 0.3}
GPT2 |= {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "use_cache": False}
T5 = {"vocab_size": WORDS, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0}
T5 |= {"decoder_start_token_id": 0, "use_cache": False, "feed_forward_proj": "gated-gelu"}
EAGER = {"attn_implementation": "eager"}

MODELS = {
    "bert": of_transformers("BertForSequenceClassification", BERT, classes),
    "eager bert": of_transformers("BertForMaskedLM", BERT | EAGER, words),
    "distilbert": of_transformers("DistilBertForSequenceClassification", DISTILBERT, classes),
    "roberta": of_transformers("RobertaForMaskedLM", BERT, words, padding=1),
    "mpnet": of_transformers("MPNetForSequenceClassification", BERT, classes, padding=1),
    "gpt2": of_transformers("GPT2LMHeadModel", GPT2, words),
    "eager gpt2": of_transformers("GPT2ForSequenceClassification", GPT2 | EAGER | {"pad_token_id": 0}, classes),
    "llama": of_transformers("LlamaForCausalLM", DECODER | {"tie_word_embeddings": True}, words),
    "t5": of_transformers("T5ForConditionalGeneration", T5 | EAGER, words),
    "clip": clip,
    "mae": mae,
    "encoder": encoder,
    "indexing": indexing,
}
answering_bert = of_transformers("BertForQuestionAnswering", BERT, answers)
padded_bert = of_transformers("BertForTokenClassification", BERT | {"num_labels": WORDS}, every_word)
