"""Real architectures with random weights, exported by PyTorch. Needs torch and transformers.

python -m benchmarks.exports bert bert-base.onnx
"""

import argparse
from pathlib import Path

TEXT_AXES = {0: "batch", 1: "sequence"}
NAMES = ("bert", "llama", "deberta", "swin")


def _network(name: str, layers: int | None):
    import transformers as hf

    eager = {"attn_implementation": "eager"}
    if name == "bert":
        return hf.BertModel(hf.BertConfig(num_hidden_layers=layers or 12, **eager), add_pooling_layer=False)
    if name == "swin":
        return hf.SwinModel(hf.SwinConfig(**eager))
    small = {"vocab_size": 1000, "hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, **eager}
    if name == "llama":
        return hf.LlamaModel(hf.LlamaConfig(num_hidden_layers=layers or 32, use_cache=False, **small))
    relative = {"relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"]}
    return hf.DebertaV2Model(hf.DebertaV2Config(num_hidden_layers=layers or 12, **relative, **small))


def export(name: str, path: Path, layers: int | None = None) -> None:
    import torch

    class LastHiddenState(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = _network(name, layers)

        def forward(self, data, mask=None):
            if mask is not None and name != "deberta":
                # Given in the additive form, which spares the exporter the library's untraceable mask builder.
                mask = (1.0 - mask[:, None, None, :].float()) * -1e4
                if name == "llama":
                    steps = torch.arange(data.shape[1])
                    mask = mask + (steps[None, :] > steps[:, None]).float() * -1e4
            return (self.model(data) if mask is None else self.model(data, attention_mask=mask)).last_hidden_state

    torch.manual_seed(0)
    if name == "swin":
        inputs, axes = {"pixels": torch.randn(1, 3, 224, 224)}, None
    else:
        inputs = {key: torch.ones(2, 16, dtype=torch.int64) for key in ("input_ids", "attention_mask")}
        axes = dict.fromkeys([*inputs, "hidden"], TEXT_AXES)
    torch.onnx.export(
        LastHiddenState().eval(),
        tuple(inputs.values()),
        str(path),
        input_names=list(inputs),
        output_names=["hidden"],
        dynamic_axes=axes,
        opset_version=17,
        dynamo=False,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=NAMES)
    parser.add_argument("path", type=Path)
    parser.add_argument("--layers", type=int)
    arguments = parser.parse_args()
    export(arguments.name, arguments.path, arguments.layers)
