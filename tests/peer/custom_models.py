"""Models that bring their own inputs and loss, each with one way of giving them to the client."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers
from torch import nn
from torch.nn import functional

MINILM, DISTILGPT2 = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
SAMPLES, TOKENS, CLASSES = 10, 12, 5
TINY_BERT = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TINY_BERT |= {"intermediate_size": 24, "max_position_embeddings": 16, "initializer_range": 0.3}


@dataclass
class Case:
    """`reference` computes the same loss from the module and a batch, with nothing of the client's."""

    module: nn.Module
    data: dict[str, torch.Tensor]
    loss: Callable | None
    reference: Callable


def sentences(words, least=1):
    """Of different lengths, and padded with token 0."""
    mask = torch.arange(TOKENS) < torch.randint(3, TOKENS + 1, (SAMPLES, 1))
    return {"input_ids": torch.randint(least, words, (SAMPLES, TOKENS)) * mask, "attention_mask": mask.long()}


def bert_options(dropout):
    return {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}


def own_loss(module, batch):
    return module(**batch).loss


def minilm(is_tiny, dropout=0.0):
    options = bert_options(dropout) | {"num_labels": CLASSES}
    kind = transformers.BertForSequenceClassification
    module = (
        kind(transformers.BertConfig(**TINY_BERT, **options)) if is_tiny else kind.from_pretrained(MINILM, **options)
    )
    data = sentences(module.config.vocab_size) | {"labels": torch.randint(CLASSES, (SAMPLES,))}
    data["token_type_ids"] = (torch.arange(TOKENS) > 4) * data["attention_mask"]
    return Case(module.train(), data, None, own_loss)


def distilgpt2(is_tiny, dropout=0.0):
    options = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), dropout)
    tiny = {"vocab_size": 50, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 16, "initializer_range": 0.3}
    tiny |= {"bos_token_id": 0, "eos_token_id": 0}
    kind = transformers.GPT2LMHeadModel
    module = (
        kind(transformers.GPT2Config(**tiny, **options)) if is_tiny else kind.from_pretrained(DISTILGPT2, **options)
    )
    data = sentences(module.config.vocab_size)
    data["labels"] = data["input_ids"].masked_fill(data["attention_mask"] == 0, -100)

    def reference(module, batch):  # Transformers' own loss rounds the logits to float32.
        logits = module(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        return functional.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())

    return Case(module.train(), data, None, reference)


class TwoTowers(nn.Module):
    def __init__(self, text):
        super().__init__()
        self.text, self.logit_scale = text, nn.Parameter(torch.tensor(2.0))
        self.image = nn.Sequential(
            nn.Conv2d(3, 8, 3, stride=2, bias=False), nn.BatchNorm2d(8), nn.GELU(), nn.Flatten(), nn.Linear(72, 8)
        )
        self.projection = nn.Linear(text.config.hidden_size, 8, bias=False)

    def forward(self, pixel_values, input_ids, attention_mask):
        tokens, weights = self.text(input_ids, attention_mask).last_hidden_state, attention_mask.unsqueeze(-1)
        text = self.projection((tokens * weights).sum(1) / weights.sum(1).clamp(min=1))
        return functional.normalize(self.image(pixel_values)), functional.normalize(text)


def contrastive_loss(outputs, model):
    images, texts = outputs
    logits, pairs = model.logit_scale.exp() * images @ texts.T, torch.arange(images.shape[0])
    loss = (functional.cross_entropy(logits, pairs) + functional.cross_entropy(logits.T, pairs)) / 2
    return {"loss": loss, "accuracy": (logits.argmax(1) == pairs).float().mean()}


def two_tower(is_tiny, dropout=0.0):
    options = bert_options(dropout)
    if is_tiny:
        text = transformers.BertModel(transformers.BertConfig(**TINY_BERT, **options))
    else:
        text = transformers.BertModel.from_pretrained(MINILM, **options)
    data = {"pixel_values": torch.randn(SAMPLES, 3, 8, 8)} | sentences(text.config.vocab_size)
    return Case(TwoTowers(text).train(), data, contrastive_loss, lambda m, b: contrastive_loss(m(**b), m)["loss"])


def mae(is_tiny, dropout=0.0):
    """The noise that picks the masked patches is a field, so that PyTorch masks the same ones."""
    width, size, patch, layers = (16, 8, 2, 1) if is_tiny else (192, 64, 8, 4)
    encoder = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers}
    encoder |= {"num_attention_heads": 2}
    decoder = {f"decoder_{name}": value for name, value in encoder.items()}
    config = transformers.ViTMAEConfig(
        image_size=size, patch_size=patch, norm_pix_loss=True, **encoder, **decoder, **bert_options(dropout)
    )
    data = {"pixel_values": torch.randn(SAMPLES, 3, size, size), "noise": torch.rand(SAMPLES, (size // patch) ** 2)}
    return Case(transformers.ViTMAEForPreTraining(config), data, None, own_loss)


class Pair(nn.Module):
    """The teacher has dropout, which its eval mode turns off."""

    def __init__(self, student, teacher):
        super().__init__()
        self.student, self.teacher = student, teacher.eval().requires_grad_(False)

    def forward(self, input_ids, attention_mask):
        return self.student(input_ids, attention_mask).logits, self.teacher(input_ids, attention_mask).logits


def distillation_loss(outputs, labels, temperature=2.0):
    student, teacher = (logits / temperature for logits in outputs)
    soft = functional.kl_div(student.log_softmax(1), teacher.softmax(1), reduction="batchmean") * temperature**2
    return {"loss": 0.7 * soft + 0.3 * functional.cross_entropy(outputs[0], labels), "divergence": soft}


def distillation(is_tiny, dropout=0.0):
    teacher = minilm(is_tiny, dropout=0.1).module
    small = TINY_BERT | bert_options(dropout) | {"vocab_size": teacher.config.vocab_size, "num_hidden_layers": 1}
    student = transformers.BertForSequenceClassification(transformers.BertConfig(**small, num_labels=CLASSES))
    data = sentences(teacher.config.vocab_size) | {"labels": torch.randint(CLASSES, (SAMPLES,))}

    def reference(module, batch):
        return distillation_loss(module(batch["input_ids"], batch["attention_mask"]), batch["labels"])["loss"]

    return Case(Pair(student, teacher), data, distillation_loss, reference)


def t5(is_tiny):
    """Its attention has a learnt bias."""
    sizes = {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(**sizes, dropout_rate=0, decoder_start_token_id=0)
    data = sentences(50) | {"labels": torch.randint(50, (SAMPLES, 5))}
    return Case(transformers.T5ForConditionalGeneration(config), data, None, own_loss)


def clip(is_tiny):
    """Its loss takes the len() of a batch."""
    tower = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = tower | {"vocab_size": 50, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.CLIPConfig(
        text_config=text, vision_config=tower | {"image_size": 8, "patch_size": 4}, projection_dim=8
    )

    def loss(model, batch):
        return model(**batch, return_loss=True).loss

    data = sentences(50) | {"pixel_values": torch.randn(SAMPLES, 3, 8, 8)}
    return Case(transformers.CLIPModel(config), data, loss, loss)


CASES = [minilm, distilgpt2, two_tower, mae, distillation]
