"""Hugging Face models with `attn_implementation="tilewright"`, against their eager attention."""

import copy
from unittest import mock

import pytest
import torch
from accuracy import FLOOR, errors
from ops.flash import reference

import tilewright as tw

CPU = pytest.param("cpu", marks=pytest.mark.costly)
GPU = pytest.param("cuda", marks=pytest.mark.gpu)
SMALL = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.1,  # so that attention is far from uniform
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 32}
MODELS = {
    "llama": GROUPED,
    "gemma2": GROUPED
    | {"sliding_window": 9, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 20},
    "gpt_oss": GROUPED | {"sliding_window": 9, "num_local_experts": 2, "num_experts_per_tok": 2},
    "llama4_text": GROUPED
    | {"attention_chunk_size": 8, "intermediate_size_mlp": 96, "num_local_experts": 2},
    # These two keep their own head sizes: 256 and 512, and 192 with values of 128.
    "gemma4_text": {"num_key_value_heads": 2, "sliding_window": 9}
    | {"vocab_size_per_layer_input": 97, "hidden_size_per_layer_input": 8},
    "deepseek_v3": {"num_key_value_heads": 4, "q_lora_rank": 32},
    "persimmon": {},
    "bert": {},
    "modernbert": {"local_attention": 8, "cls_token_id": 2, "sep_token_id": 3},
    "mpt": {},
}


@pytest.fixture(scope="module")
def transformers():
    module = pytest.importorskip("transformers")
    tw.register_with_transformers()
    return module


@pytest.fixture
def pair(transformers):
    """Makes a random model with eager attention, and the same with Tilewright's."""

    def make(kind, head=transformers.AutoModelForCausalLM, **settings):
        def model(implementation):
            torch.manual_seed(0)
            config = transformers.AutoConfig.for_model(kind, **SMALL | MODELS[kind] | settings)
            chosen = {"attn_implementation": implementation, "experts_implementation": "eager"}
            return head.from_config(config, **chosen).eval()

        return model("eager"), model("tilewright")

    return make


@pytest.fixture(params=["reference", CPU, GPU])
def place(request):
    """In a plain run the tests' own attention stands in, since each set of options is a compile."""
    if request.param != "reference":
        yield request.param
        return

    def attention(q, k, v, **options):
        given = {name: x for name, x in options.items() if x is not None}
        rows = (reference.attend(*x, b, q.dtype, given)[0] for b, x in enumerate(zip(q, k, v)))
        return torch.stack(list(rows))

    with mock.patch.object(tw.ops, "attention", attention):
        yield "cpu"


def batch(place, length=24, padding="left"):
    tokens = torch.randint(4, 97, (3, length), generator=torch.Generator().manual_seed(1))
    present = torch.arange(length) >= torch.tensor([0, 5, length - 3])[:, None]
    present = {"left": present, "right": present.flip(1), "none": present | True}[padding]
    return {"input_ids": (tokens * present).to(place), "attention_mask": present.long().to(place)}


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def generated(model, inputs, tokens, **settings):
    """The new tokens, and the logits that chose them."""
    settings |= {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    result = model.generate(**inputs, max_new_tokens=tokens, **settings)
    return result.sequences[:, -tokens:], torch.stack(result.logits)


def test_a_pretrained_model_generates_the_same_tokens(transformers):
    name = "distilbert/distilgpt2"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, attn_implementation="tilewright"
        )
    except OSError as error:
        pytest.skip(f"the Hugging Face hub cannot be reached: {error}")
    tokenizer.pad_token = tokenizer.eos_token
    prompts = ["A compiler is", "The three largest cities of the country, in order of size, are"]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    assert not inputs["attention_mask"][0, 0]

    with mock.patch.object(tw.ops, "attention", wraps=tw.ops.attention) as attention:
        found = generated(model, inputs, 8)
    assert [x.args[0].shape[1] for x in attention.call_args_list[6:]] == [1] * 6 * 7  # a cache
    model.set_attn_implementation("eager")
    assert_close(found, generated(model, inputs, 8))


@pytest.mark.parametrize("device", [CPU, GPU])
@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "gemma4_text", "deepseek_v3"])
def test_a_bf16_model_meets_the_accuracy_rule(pair, kind, padding, device):
    eager, ours = (x.to(device, torch.bfloat16).train() for x in pair(kind))
    inputs = batch(device, 150, padding)
    present = inputs["attention_mask"].bool()
    weights = torch.randn(int(present.sum()), 97, generator=torch.Generator().manual_seed(2))

    def results(model):
        logits = model(**inputs).logits[present]
        gradients = torch.autograd.grad(
            (logits.double() * weights.to(device)).sum(), list(model.parameters())
        )
        return logits, *gradients

    # Eager attention takes its softmax in f32, where a float64 mask would be -inf.
    exact = results(copy.deepcopy(eager).float())
    names = "logits", *(name for name, _ in eager.named_parameters())
    for name, found, plain, right in zip(names, results(ours), results(eager), exact, strict=True):
        error, allowed = errors(found, right).max(), errors(plain, right).max()
        assert error <= (2 if name == "logits" else 3) * allowed + FLOOR, name


@pytest.mark.parametrize("device", [CPU, GPU])
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [("gemma4_text", [(256, 256), (512, 512)]), ("deepseek_v3", [(192, 128)] * 2)],
)
def test_real_head_sizes_train_and_generate(pair, kind, sizes, device):
    inputs, models = batch(device, 40), [x.to(device) for x in pair(kind)]

    def results(model):
        logits = model(**inputs).logits[inputs["attention_mask"].bool()]
        loss = logits.logsumexp(-1).mean()
        return (
            logits,
            torch.autograd.grad(loss, list(model.parameters())),
            generated(model, inputs, 3),
        )

    with mock.patch.object(tw.ops, "attention", wraps=tw.ops.attention) as attention:
        assert_close(results(models[1]), results(models[0]))
    assert [(x.args[1].shape[3], x.args[2].shape[3]) for x in attention.call_args_list[:2]] == sizes


@pytest.mark.parametrize(
    ("kind", "padding", "cache"),
    [
        ("llama", "left", "dynamic"),
        ("llama", "none", "static"),
        ("gemma2", "none", "dynamic"),
        ("gemma2", "left", "static"),
        ("gpt_oss", "left", "dynamic"),
        pytest.param("llama4_text", "left", "dynamic", marks=pytest.mark.costly),
    ],
)
def test_generation_past_the_window(pair, place, kind, padding, cache):
    settings = {"cache_implementation": cache, "disable_compile": True}
    inputs = batch(place, 7, padding)
    expected, found = (generated(x.to(place), inputs, 6, **settings) for x in pair(kind))
    assert_close(found, expected)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@torch.no_grad()
def test_a_prompt_may_come_in_parts(pair, place, kind):
    eager, ours = (x.to(place) for x in pair(kind))
    tokens, present = batch(place).values()
    first = ours(tokens[:, :14], attention_mask=present[:, :14])
    second = ours(tokens[:, 14:], attention_mask=present, past_key_values=first.past_key_values)
    expected = eager(tokens, attention_mask=present).logits[:, 14:]
    assert_close(*(x[present[:, 14:].bool()] for x in (second.logits, expected)))


@pytest.mark.parametrize("padding", ["right", "none"])
@pytest.mark.parametrize("kind", ["bert", "modernbert", "gemma2"])
@torch.no_grad()
def test_encoders_and_right_padding(transformers, pair, place, kind, padding):
    inputs = batch(place, padding=padding)
    expected, found = (x.to(place)(**inputs)[0] for x in pair(kind, transformers.AutoModel))
    assert_close(*(x[inputs["attention_mask"].bool()] for x in (found, expected)))


@pytest.mark.parametrize("given", ["positions", "offsets", "both"])
@torch.no_grad()
def test_packed_sequences_do_not_see_each_other(pair, place, given):
    eager, ours = (x.to(place) for x in pair("gemma2"))
    tokens, lengths = batch(place)["input_ids"][:1], [13, 1, 10]
    inputs = {"position_ids": torch.cat([torch.arange(n) for n in lengths])[None].to(place)}
    if given != "positions":
        offsets = torch.tensor([0, 13, 14, 24], dtype=torch.int32, device=place)
        inputs |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    with mock.patch.object(tw.ops, "attention", wraps=tw.ops.attention) as attention:
        found = ours(tokens, **inputs, use_cache=given == "offsets").logits
    assert attention.called and all(x.kwargs.get("bias") is None for x in attention.call_args_list)
    assert_close(found, torch.cat([eager(x).logits for x in tokens.split(lengths, 1)], 1))


def collated(transformers, place, **settings):
    """Three documents, and the same in one row."""
    documents = batch(place)["input_ids"][:1].split([13, 1, 10], 1)
    collator = transformers.DataCollatorWithFlattening(**settings)
    inputs = collator([{"input_ids": x[0].tolist()} for x in documents])
    return documents, {name: x.to(place) for name, x in inputs.items() if name != "labels"}


@pytest.mark.parametrize("kind", ["llama", "gemma2", "llama4_text", "persimmon"])
@pytest.mark.parametrize("beside", ["nothing", "a mask of ones", "padding", "a static cache"])
@torch.no_grad()
def test_packed_documents_stay_apart_with_the_default_config(
    transformers, pair, place, kind, beside
):
    """Llama 4 has chunks, and like Persimmon it gives its layers no positions."""
    eager, ours = (x.to(place) for x in pair(kind))
    (documents, inputs), own = collated(transformers, place), slice(0, 24)
    if beside in ("a mask of ones", "padding"):
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    if beside == "padding":
        inputs = {name: torch.nn.functional.pad(x, (3, 2)) for name, x in inputs.items()}
        own = slice(3, 27)
    if beside == "a static cache":
        inputs["past_key_values"] = transformers.StaticCache(ours.config, max_cache_len=40)
    expected = torch.cat([eager(x).logits for x in documents], 1)
    assert_close(ours(**inputs).logits[:, own], expected)


@torch.no_grad()
def test_documents_that_are_only_numbered(transformers, pair, place):
    eager, ours = (x.to(place) for x in pair("llama"))
    documents, inputs = collated(
        transformers, place, return_position_ids=False, return_seq_idx=True
    )
    assert_close(ours(**inputs).logits, torch.cat([eager(x).logits for x in documents], 1))


@torch.no_grad()
def test_gaps_and_padding_within_a_row_start_no_document(pair, place):
    inputs = batch(place, padding="none")
    inputs["attention_mask"][:, 7:10] = 0
    present = inputs["attention_mask"].bool()
    inputs["position_ids"] = (2 * present.cumsum(1)).masked_fill(~present, 1)
    expected, found = (x.to(place)(**inputs).logits[present] for x in pair("llama"))
    assert_close(found, expected)


@torch.no_grad()
def test_packed_documents_after_cached_tokens_are_refused(transformers, pair, place):
    ours, (documents, inputs) = pair("llama")[1].to(place), collated(transformers, place)
    with pytest.raises(tw.Error, match="packed sequences need an empty cache"):
        ours(**inputs, past_key_values=ours(documents[0]).past_key_values)


@pytest.mark.parametrize("device", [CPU, GPU])
@torch.no_grad()
def test_a_compiled_model_keeps_documents_apart(transformers, pair, device):
    eager, ours = (x.to(device) for x in pair("llama"))
    documents, inputs = collated(transformers, device)
    torch._dynamo.reset()
    fast = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_close(fast(**inputs).logits, torch.cat([eager(x).logits for x in documents], 1))


@pytest.mark.costly("gemma2", "llama4")
@pytest.mark.parametrize("kind", ["llama", "gemma2", "llama4_text"])
def test_a_compiled_training_step_has_no_dense_mask(pair, kind):
    """With no cache and no padding, transformers takes every traced row for a packed one."""
    ours, inputs = pair(kind)[1].train(), {"input_ids": batch("cpu")["input_ids"][:1]}
    shapes = []

    def record(graph, _):
        values = (node.meta.get("example_value") for node in graph.graph.nodes)
        shapes.extend(x.shape for x in values if torch.is_tensor(x))
        raise InterruptedError

    torch._dynamo.reset()
    with pytest.raises(Exception, match="InterruptedError"):
        torch.compile(ours, fullgraph=True, backend=record)(**inputs, use_cache=False)
    assert any(shape[-2:] == (24, 24) for shape in shapes) == (kind == "llama4_text")  # chunks


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize("device", [CPU, GPU])
def test_a_compiled_training_step_on_packed_rows(pair, device, kind):
    eager, ours = (x.to(device).train() for x in pair(kind))
    tokens = batch(device, padding="none")["input_ids"]
    positions = torch.stack([torch.arange(24) % n for n in (24, 13, 5)]).to(device)
    inputs = {"input_ids": tokens, "labels": tokens, "position_ids": positions, "use_cache": False}
    torch._dynamo.reset()
    losses = [x(**inputs).loss for x in (torch.compile(ours, backend="aot_eager"), eager)]
    torch.autograd.backward(losses)
    assert_close(*losses)
    assert_close(*([x.grad for x in model.parameters()] for model in (ours, eager)))


@torch.no_grad()
def test_a_callers_own_mask(pair, place):
    eager, ours = (x.to(place) for x in pair("llama"))
    seen = torch.rand(3, 1, 24, 24, generator=torch.Generator().manual_seed(3)).to(place) < 0.5
    seen |= torch.eye(24, dtype=torch.bool, device=place)
    additive = torch.where(seen, 0, torch.finfo(torch.float32).min)
    tokens = batch(place)["input_ids"]
    for mask in seen, additive:
        expected = eager(tokens, attention_mask=additive).logits
        assert_close(ours(tokens, attention_mask=mask).logits, expected)


@torch.no_grad()
def test_dropout_follows_pytorchs_generator(pair, place):
    model, inputs = pair("llama", attention_dropout=0.5)[1].to(place).train(), batch(place)
    torch.manual_seed(5)
    first, second = (model(**inputs).logits for _ in range(2))
    torch.manual_seed(5)
    assert torch.equal(model(**inputs).logits, first) and not torch.allclose(first, second)


@pytest.mark.parametrize("device", [CPU, GPU])
@torch.no_grad()
def test_a_compiled_model(pair, device):
    eager, ours = (x.to(device) for x in pair("gemma2"))
    inputs, backend = batch(device), "inductor" if device == "cuda" else "aot_eager"
    torch._dynamo.reset()
    fast = torch.compile(ours, fullgraph=True, backend=backend)
    found, expected = (x(**inputs, use_cache=False).logits for x in (fast, eager))
    assert_close(*(x[inputs["attention_mask"].bool()] for x in (found, expected)))


def test_refusals(pair):
    with pytest.raises(tw.Error, match="'output_attentions' asks for the attention weights"):
        pair("llama")[1](**batch("cpu"), output_attentions=True)
    with pytest.raises(tw.Error, match="has attention of its own"):
        pair("mpt")[1](**batch("cpu"))
