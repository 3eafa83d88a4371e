"""Published transformers at their real widths, with random weights, exported by PyTorch as users export them.

python -m benchmarks.real_models NAME DIR [--layers N] [--seed S]

It writes DIR/model.onnx, and last DIR/shapes.json: for each dynamic input, its min, opt and max shapes.
Needs torch; some need timm, transformers or diffusers.
"""

import argparse
import json
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

from .widen import widen


@dataclass
class Export:
    network: nn.Module
    inputs: dict
    outputs: list = field(default_factory=lambda: ["out"])
    shapes: dict = field(default_factory=dict)
    widened: dict = field(default_factory=dict)  # sizes of the weights' axes, and those that the file gets instead


class Call(nn.Module):
    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs):
        return self.call(self.model, *inputs)


def _linears(bias, **sizes):
    return nn.ModuleDict({name: nn.Linear(*size, bias=bias) for name, size in sizes.items()})


class Decoder(nn.Module):
    """Of the Llama family, with grouped-query attention and a key-value cache in and out, as Optimum lays it out."""

    def __init__(self, layers, width, heads, groups, inner, size, vocabulary):
        super().__init__()
        self.heads, self.groups, self.size = heads, groups, size
        square, narrow, wide = (width, heads * size), (width, groups * size), (width, inner)
        self.embed = nn.Embedding(vocabulary or 4096, width)
        self.head = nn.Linear(width, vocabulary, bias=False) if vocabulary else nn.Identity()
        self.layers = nn.ModuleList(
            _linears(False, q=square, k=narrow, v=narrow, o=square[::-1], gate=wide, up=wide, down=wide[::-1])
            for _ in range(layers)
        )
        self.gains = nn.ParameterList(nn.Parameter(1 + torch.randn(width) / 10) for _ in range(2 * layers))
        angles = torch.arange(2048)[:, None] / 1e4 ** (torch.arange(0, self.size, 2) / self.size)
        self.register_buffer("cos", angles.repeat(1, 2).cos())
        self.register_buffer("sin", angles.repeat(1, 2).sin())

    def forward(self, ids, positions, *past):
        x, presents = self.embed(ids), []
        cos, sin = self.cos[positions][:, None], self.sin[positions][:, None]
        future = torch.arange(past[0].shape[2] + ids.shape[1])[None, None] > positions[:, :, None]
        mask = future.to(x.dtype)[:, None] * -1e4

        def norm(x, gain):
            if x.dtype == torch.float16:
                wide = x.float()
                return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).half() * gain
            return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5) * gain

        def turn(x):
            return x * cos + torch.cat([-x[..., self.size // 2 :], x[..., : self.size // 2]], -1) * sin

        def for_each_head(x, batch):
            copies = x[:, :, None].expand(batch, self.groups, self.heads // self.groups, x.shape[2], self.size)
            return copies.reshape(batch, self.heads, -1, self.size)

        for i, layer in enumerate(self.layers):
            h = norm(x, self.gains[2 * i])
            b, t = h.shape[:2]
            counts = {"q": self.heads, "k": self.groups, "v": self.groups}
            q, k, v = (layer[name](h).view(b, t, count, self.size).transpose(1, 2) for name, count in counts.items())
            k, v = torch.cat([past[2 * i], turn(k)], 2), torch.cat([past[2 * i + 1], v], 2)
            presents += [k, v]
            k, v = for_each_head(k, b), for_each_head(v, b)
            mixed = (turn(q) @ k.transpose(2, 3) / self.size**0.5 + mask).softmax(-1) @ v
            x = x + layer["o"](mixed.transpose(1, 2).reshape(b, t, -1))
            h = norm(x, self.gains[2 * i + 1])
            x = x + layer["down"](functional.silu(layer["gate"](h)) * layer["up"](h))
        return self.head(x), *presents


def decoder(layers, width, heads, groups, inner, size=None, vocabulary=None, dtype=torch.float32):
    names, size = [f"{i}.{kind}" for i in range(layers) for kind in ("key", "value")], size or width // heads
    tokens = {"input_ids": torch.ones(1, 4, dtype=torch.int64), "position_ids": torch.arange(8, 12)[None]}
    cache = {f"past_key_values.{name}": torch.randn(1, groups, 8, size, dtype=dtype) for name in names}
    shapes = dict.fromkeys(tokens, ((1, 1), (1, 1), (1, 64)))
    shapes |= dict.fromkeys(cache, tuple((1, groups, length, size) for length in (1, 128, 512)))
    outputs = ["out", *(f"present.{name}" for name in names)]
    network = Decoder(layers, width, heads, groups, inner, size, vocabulary).to(dtype)
    return Export(network, tokens | cache, outputs, shapes)


def llama8b(layers):
    """16 GB in FP16. Only weights have the model's two widths, so torch exports a thin one, which is then widened."""
    width, inner = 6, 10
    thin = decoder(layers, width, 32, 8, inner, size=128, vocabulary=128256, dtype=torch.float16)
    return replace(thin, widened={width: 4096, inner: 14336})


class DiT(nn.Module):
    """A diffusion transformer: every block is modulated by the same conditioning vector."""

    def __init__(self, layers, width, heads):
        super().__init__()
        self.heads, self.patch, self.head = heads, nn.Conv2d(4, width, 2, 2), nn.Linear(width, 32)
        sizes = {"mod": (1, 6), "qkv": (1, 3), "o": (1, 1), "up": (1, 4), "down": (4, 1)}
        sizes = {name: (a * width, b * width) for name, (a, b) in sizes.items()}
        self.blocks = nn.ModuleList(_linears(True, **sizes) for _ in range(layers))

    def forward(self, latent, condition):
        x = self.patch(latent).flatten(2).transpose(1, 2)
        b, t, width = map(int, x.shape)
        for block in self.blocks:
            s1, m1, g1, s2, m2, g2 = block["mod"](functional.silu(condition))[:, None].chunk(6, -1)
            joined = block["qkv"](functional.layer_norm(x, [width]) * (1 + m1) + s1)
            q, k, v = joined.view(b, t, 3, self.heads, -1).permute(2, 0, 3, 1, 4).unbind(0)
            mixed = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(b, t, width)
            x = x + g1 * block["o"](mixed)
            inner = block["up"](functional.layer_norm(x, [width]) * (1 + m2) + s2)
            x = x + g2 * block["down"](functional.gelu(inner, approximate="tanh"))
        return self.head(x)


def dit(layers):
    return Export(DiT(layers, 768, 12), {"latent": torch.randn(2, 4, 32, 32), "condition": torch.randn(2, 768)})


def from_timm(name, layers, size=224):
    import timm

    model = timm.create_model(name, depth=layers)
    # The exporter would trace the defaults of the model's other arguments as tensors.
    return Export(Call(model, lambda model, x: model(x)), {"pixels": torch.randn(1, 3, size, size)})


class HiddenStates(nn.Module):
    def __init__(self, model, causal=False):
        super().__init__()
        self.model, self.causal = model, causal

    def forward(self, data, mask=None):
        if mask is None:
            return self.model(data).last_hidden_state
        # In the additive form, as the library makes it: its own mask builder cannot be traced.
        steps, hidden = torch.arange(data.shape[1]), mask[:, None, None, :] == 0
        if self.causal:
            hidden = hidden | (steps[None, :] > steps[:, None])
        mask = hidden.float() * torch.finfo(torch.float32).min
        return self.model(data, attention_mask=mask).last_hidden_state


def on_tokens(network):
    inputs = {name: torch.ones(2, 16, dtype=torch.int64) for name in ("input_ids", "attention_mask")}
    return Export(network, inputs, shapes=dict.fromkeys(inputs, ((1, 8), (2, 128), (4, 256))))


def bert_large(layers):
    import transformers

    sizes = {"hidden_size": 1024, "num_attention_heads": 16, "intermediate_size": 4096}
    config = transformers.BertConfig(num_hidden_layers=layers, attn_implementation="eager", **sizes)
    model = transformers.BertModel(config, add_pooling_layer=False)

    def call(model, ids, mask):
        return model(ids, attention_mask=(1.0 - mask[:, None, None, :].float()) * -1e4).last_hidden_state

    # Some versions would give a mask that is additive already two more axes, or refuse it.
    model.get_extended_attention_mask = lambda mask, *_, **__: mask
    it = on_tokens(Call(model, call))
    return replace(it, shapes=dict.fromkeys(it.inputs, ((1, 8), (8, 128), (16, 256))))


def swinv2_base(layers):
    """Four stages, of which the third has `layers` blocks."""
    import transformers

    sizes = {"image_size": 256, "window_size": 8, "embed_dim": 128, "num_heads": [4, 8, 16, 32]}
    model = transformers.Swinv2Model(transformers.Swinv2Config(depths=[2, 2, layers, 2], **sizes), False)
    return Export(HiddenStates(model), {"pixels": torch.randn(1, 3, 256, 256)})


def flux(layers):
    """FLUX's transformer at a third of its width. A third of its blocks have two streams, and the rest one."""
    import diffusers

    depths = {"num_layers": layers // 3, "num_single_layers": layers - layers // 3}
    model = diffusers.FluxTransformer2DModel(num_attention_heads=8, joint_attention_dim=1024, **depths)
    angles = torch.randn(64 + 256, 128)
    model.pos_embed.forward = lambda ids: (angles.cos(), angles.sin())  # its own is in FP64
    for module in model.modules():
        if isinstance(module, nn.RMSNorm):  # which opset 17 lacks
            module.forward = lambda x, it=module: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * it.weight

    def call(model, *inputs):
        return model(*inputs, torch.zeros(256, 3), torch.zeros(64, 3), return_dict=False)[0]

    inputs = {"latent": torch.randn(1, 256, 64), "text": torch.randn(1, 64, 1024), "pooled": torch.randn(1, 768)}
    return Export(Call(model, call), inputs | {"timestep": torch.ones(1)})


def sam_base(layers):
    """Segment Anything's encoder: every third block attends globally, and the others in windows."""
    import timm

    depth = {"depth": layers, "global_attn_indexes": list(range(2, layers, 3))}
    model = timm.create_model("samvit_base_patch16", img_size=512, **depth)
    return Export(Call(model, lambda model, x: model.forward_features(x)), {"pixels": torch.randn(1, 3, 512, 512)})


def gpt2_medium(layers):
    import transformers

    config = transformers.GPT2Config(
        n_layer=layers, n_embd=1024, n_head=16, use_cache=False, attn_implementation="eager"
    )
    return on_tokens(HiddenStates(transformers.GPT2Model(config), causal=True))


def t5_large_encoder(layers):
    import transformers

    config = transformers.T5Config(num_layers=layers, d_model=1024, d_ff=4096, num_heads=16)
    return on_tokens(HiddenStates(transformers.T5EncoderModel(config)))


def whisper_medium_encoder(layers):
    from transformers.models.whisper import WhisperConfig, modeling_whisper

    sizes = {"d_model": 1024, "encoder_ffn_dim": 4096, "encoder_attention_heads": 16}
    config = WhisperConfig(encoder_layers=layers, attn_implementation="eager", **sizes)
    return Export(HiddenStates(modeling_whisper.WhisperEncoder(config)), {"features": torch.randn(1, 80, 3000)})


MODELS = {
    "vit_large": lambda layers=24: from_timm("vit_large_patch16_224", layers),
    "smollm_kv": lambda layers=30: decoder(layers, 576, 9, 3, 1536),
    "llama1b_kv": lambda layers=16: decoder(layers, 2048, 32, 8, 8192),
    "llama3b_kv": lambda layers=28: decoder(layers, 3072, 24, 8, 8192),
    "llama8b_kv": lambda layers=32: llama8b(layers),
    "bert_large": lambda layers=24: bert_large(layers),
    "eva02_large": lambda layers=24: from_timm("eva02_large_patch14_224", layers),
    "swinv2_base": lambda layers=18: swinv2_base(layers),
    "flux": lambda layers=24: flux(layers),
    "sam_base": lambda layers=12: sam_base(layers),
    "dit": lambda layers=20: dit(layers),
    "gpt2_medium": lambda layers=24: gpt2_medium(layers),
    "whisper_encoder": lambda layers=24: whisper_medium_encoder(layers),
    "dinov2_large": lambda layers=24: from_timm("vit_large_patch14_dinov2", layers, 518),
    "t5_encoder": lambda layers=24: t5_large_encoder(layers),
}


def export(name, folder, layers=None, seed=0):
    torch.manual_seed(seed)
    torch.set_num_threads(2)  # several exports run at once, and each would start a thread for every core
    folder.mkdir(parents=True, exist_ok=True)
    it = MODELS[name](layers) if layers else MODELS[name]()
    with torch.no_grad():  # as after training: exporters merge weights that are equal
        for weight in it.network.parameters():
            if weight.dim() == 1 or not weight.any():
                weight += torch.randn_like(weight) * 0.002
    axes = {
        name: {at: f"{'past' if len(low) == 4 else 'in'}_{at}" for at in range(len(low)) if low[at] != high[at]}
        for name, (low, _, high) in it.shapes.items()
    }
    torch.onnx.export(
        it.network.eval(),
        tuple(it.inputs.values()),
        str(folder / "model.onnx"),
        input_names=list(it.inputs),
        output_names=it.outputs,
        dynamic_axes=axes or None,
        opset_version=17,
        dynamo=False,
    )
    if it.widened:
        widen(folder / "model.onnx", it.widened, seed)
    (folder / "shapes.json").write_text(json.dumps(it.shapes))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=MODELS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--seed", type=int, default=0)
    export(**vars(parser.parse_args()))
