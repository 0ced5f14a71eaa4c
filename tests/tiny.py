"""Tiny checkpoints, saved in their real layout, and transformers' own answer to compare with."""

import copy
import functools

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
EOS = 2
VOCAB_SIZE = 256 + len(SPECIAL_TOKENS)
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": EOS,
    "pad_token_id": 0,
}


def byte_tokenizer():
    """One token for each byte, so that any text can be written and characters split across tokens."""
    vocab = {token: i for i, token in enumerate(SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=SPECIAL_TOKENS[EOS], chat_template=CHAT_TEMPLATE
    )


def build(model_type="llama", seed=0, **overrides):
    """A random model. The wide initialisation makes a fault in the cache move the logits visibly."""
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | overrides)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def disturbed(model, noise=0.008, seed=1):
    """A copy that agrees with `model` on some tokens and not on others."""
    twin = copy.deepcopy(model)
    generator = torch.Generator().manual_seed(seed)
    for weight in twin.parameters():
        weight.data += noise * torch.randn(weight.shape, generator=generator)
    return twin


def save(model, folder):
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


@functools.lru_cache(maxsize=2)
def reference_model(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def reference_greedy(name, prompt_ids, max_tokens, eos_token_id=None):
    """transformers' float32 greedy output. It runs to `max_tokens` unless an end token is given."""
    ids = torch.tensor([list(prompt_ids)])
    output = reference_model(name).generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=max_tokens,
        do_sample=False,
        eos_token_id=eos_token_id,
    )
    return output[0, ids.shape[1] :].tolist()
