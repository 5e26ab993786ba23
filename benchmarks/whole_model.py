"""Times an eight-layer Llama's training steps and generation, beside PyTorch's own attention.

It needs an NVIDIA GPU and transformers. With an empty cache, the first times include compiling.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

import tilewright as tw

_WORDS, _NEW_TOKENS, _STEPS = 32000, 150, 6
_PADDED = 2048, 300, 900, 1500, 100, 2000, 700, 1200
_SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 8}
_HEADS = {"num_attention_heads": 16, "num_key_value_heads": 4, "max_position_embeddings": 16384}


def seconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - started


def training(model: Any, batch: int, length: int, lengths: tuple[int, ...] = ()) -> list[float]:
    tokens = torch.randint(_WORDS, (batch, length)).cuda()
    mask = (
        (torch.arange(length) < torch.tensor(lengths)[:, None]).long().cuda() if lengths else None
    )

    def step() -> None:
        model.train()(tokens, attention_mask=mask, labels=tokens, use_cache=False).loss.backward()

    return [seconds(step) for _ in range(_STEPS)]


def generation(model: Any, batch: int) -> list[float]:
    """The second prompt has lengths that the first did not."""
    counts = {"max_new_tokens": _NEW_TOKENS, "min_new_tokens": _NEW_TOKENS}
    generate, times = partial(model.eval().generate, do_sample=False, pad_token_id=0, **counts), []
    for length in 900, 1200:
        tokens = torch.randint(_WORDS, (batch, length)).cuda()
        mask = (torch.arange(length) >= 50 * torch.arange(batch)[:, None]).long().cuda()
        times.append(seconds(partial(generate, tokens, attention_mask=mask)))
    return times


def main() -> None:
    torch.backends.cuda.enable_cudnn_sdp(False)  # which would plan anew for each length
    tw.register_with_transformers()
    config = transformers.LlamaConfig(vocab_size=_WORDS, **_SIZES, **_HEADS)
    with torch.device("cuda"):  # as a default, it would take every tensor call through Python
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    cases = {
        "training 2 x 8k": partial(training, model, 2, 8192),
        "training 8 x 2k, padded": partial(training, model, 8, 2048, _PADDED),
        "training 4 x 512": partial(training, model, 4, 512),
        "generation, batch 1": partial(generation, model, 1),
        "generation, batch 8": partial(generation, model, 8),
    }
    print(f"{torch.cuda.get_device_name()}: milliseconds at first, and once warm")
    for name, case in cases.items():
        for attention in "sdpa", "tilewright":
            model.set_attn_implementation(attention)
            first, *later = case()
            print(f"{name:26}{attention:12}{first * 1e3:10.1f}{min(later) * 1e3:10.1f}", flush=True)


if __name__ == "__main__":
    main()
