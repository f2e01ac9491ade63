"""Quantised safetensors folders, each with the floats that its matrices stand for.

A scheme takes a matrix, and gives its parts by their names' endings, and those floats."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from tiny_models import edit_json, save_model

Parts = dict[str, torch.Tensor]


@dataclass
class Scheme:
    settings: dict[str, Any]
    quantise: Callable[[torch.Tensor], tuple[Parts, torch.Tensor]]
    type_name: str  # as `inspect` reports it
    file: str | None = None  # holds the settings, in place of config.json


def tiles(matrix: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """[tile rows][tile columns][values], padded with zeros."""
    padding = (0, -matrix.shape[1] % columns, 0, -matrix.shape[0] % rows)
    padded = torch.nn.functional.pad(matrix, padding)
    return padded.unfold(0, rows, rows).unfold(1, columns, columns).flatten(2)


# ---- By compressed-tensors' own code ----


def compressed(layout: str, type_name: str, **weights: Any) -> Scheme:
    arguments = QuantizationArgs(**weights)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)

    def quantise(matrix: torch.Tensor) -> tuple[Parts, torch.Tensor]:
        rows = matrix.shape[0] if arguments.strategy == "tensor" else 1
        size = arguments.block_structure or (rows, arguments.group_size or matrix.shape[1])
        least, most = tiles(matrix, *size).aminmax(dim=-1)
        parts, whole = {"weight": matrix}, None
        if arguments.strategy == "tensor_group":
            whole = parts["weight_global_scale"] = generate_gparam(*matrix.aminmax())
        scales, zeros = calculate_qparams(least, most, arguments, whole)
        parts |= {"weight_scale": scales, "weight_zero_point": zeros}
        floats = fake_quantize(matrix, scales, zeros, arguments, global_scale=whole)
        return BaseCompressor.get_value_from_registry(layout).compress(parts, scheme), floats

    groups = {"group_0": json.loads(scheme.model_dump_json())}
    settings = {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}
    return Scheme(settings, quantise, type_name)


def packed(bits: int, type_name: str, **weights: Any) -> Scheme:
    return compressed("pack-quantized", type_name, num_bits=bits, **weights)


def fp8(**weights: Any) -> Scheme:
    return compressed("float-quantized", "FP8", num_bits=8, type="float", **weights)


def fp4(kind: str, **weights: Any) -> Scheme:
    return compressed(f"{kind.lower()}-pack-quantized", kind, num_bits=4, type="float", **weights)


NVFP4 = fp4("NVFP4", strategy="tensor_group", group_size=16, scale_dtype=torch.float8_e4m3fn)


def changed(scheme: Scheme, settings: Any, change: Callable[[Parts], Parts], **more: Any) -> Scheme:
    """The same numbers, as another tool writes them."""

    def quantise(matrix: torch.Tensor) -> tuple[Parts, torch.Tensor]:
        parts, floats = scheme.quantise(matrix)
        return change(parts), floats

    return Scheme(settings, quantise, scheme.type_name, **more)


def as_modelopt(parts: Parts) -> Parts:
    whole = 1 / parts["weight_global_scale"].reshape(())
    scales = {"weight_scale": parts["weight_scale"], "weight_scale_2": whole}
    return {"weight": parts["weight_packed"], "input_scale": torch.tensor(0.5)} | scales


def shuffled(scheme: Scheme) -> Scheme:
    """Act-order, as compressed-tensors wrote it before it dropped weight_g_idx."""
    weights = scheme.settings["config_groups"]["group_0"]["weights"]

    def quantise(matrix: torch.Tensor) -> tuple[Parts, torch.Tensor]:
        order = torch.randperm(matrix.shape[1])
        parts, floats = scheme.quantise(matrix[:, order])
        back = order.argsort()
        codes = (parts["weight_packed"][..., None] >> torch.arange(0, 32, 4) & 15).flatten(1)
        groups = (back // weights["group_size"]).int()
        parts |= {"weight_packed": pack(codes[:, back], 4), "weight_g_idx": groups}
        return parts, floats[:, back]

    return Scheme(scheme.settings, quantise, scheme.type_name)


# ---- GPTQ and AWQ, whose own packages need a GPU to install ----


def pack(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Each row as a stream of bits in 32-bit words."""
    stream = (codes.long()[..., None] >> torch.arange(bits) & 1).reshape(len(codes), -1, 32)
    return (stream << torch.arange(32)).sum(-1).int()


def round_to_groups(matrix: torch.Tensor, groups: torch.Tensor, bits: int, symmetric: bool) -> Any:
    """codes[rows][columns], zeros[groups][rows], scales[groups][rows], and the floats."""
    top, shape = 2**bits - 1, (int(groups.max()) + 1, len(matrix))
    scales = ((1 + torch.rand(shape)) * 3 * matrix.std() / top).half()
    zeros = torch.randint(top + 1, shape)
    zeros = torch.where((torch.rand(shape) < 0.9) | symmetric, (top + 1) // 2, zeros)
    steps, middles = scales[groups].T.float(), zeros[groups].T
    codes = (matrix / steps + middles).round().clamp(0, top)
    return codes, zeros, scales, steps * (codes - middles)


def gptq(bits: int, group: int, type_name: str, file: str | None = None, **settings: Any) -> Scheme:
    def quantise(matrix: torch.Tensor) -> tuple[Parts, torch.Tensor]:
        columns = matrix.shape[1]
        groups = torch.arange(columns) // (columns if group < 0 else group)
        if settings.get("desc_act"):
            # One order for matrices of one shape, so that some neighbours share it and some do not.
            generator = torch.Generator().manual_seed(len(matrix))
            groups = groups[torch.randperm(columns, generator=generator)]
        codes, zeros, scales, floats = round_to_groups(matrix, groups, bits, settings["sym"])
        stored = zeros if settings.get("checkpoint_format") == "gptq_v2" else zeros - 1
        parts = {"qweight": pack(codes, bits).T, "qzeros": pack(stored, bits), "scales": scales}
        return parts | {"g_idx": groups.int(), "bias": torch.zeros(len(matrix)).half()}, floats

    named = {} if file else {"quant_method": "gptq"}
    return Scheme(named | {"bits": bits, "group_size": group} | settings, quantise, type_name, file)


def awq(group: int, type_name: str) -> Scheme:
    def interleave(codes: torch.Tensor) -> torch.Tensor:
        return pack(codes.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    def quantise(matrix: torch.Tensor) -> tuple[Parts, torch.Tensor]:
        groups = torch.arange(matrix.shape[1]) // group
        codes, zeros, scales, floats = round_to_groups(matrix, groups, 4, symmetric=False)
        parts = {"qweight": interleave(codes.T), "qzeros": interleave(zeros), "scales": scales}
        return parts, floats

    settings = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm"}
    return Scheme(settings | {"zero_point": True}, quantise, type_name)


FP8_BLOCKS = fp8(strategy="block", block_structure=[128, 128])
SCHEMES = {
    "awq": awq(128, "INT4_G128_F16"),
    "awq-32": awq(32, "INT4_G32_F16"),
    "gptq": gptq(4, 128, "INT4_G128_F16", sym=True),
    "gptq-v2": gptq(4, 64, "INT4_G64_F16", sym=False, checkpoint_format="gptq_v2"),
    "gptq-8-bit": gptq(8, 64, "INT8_G64_F16", sym=True),
    "gptq-8-bit-rows": gptq(8, -1, "INT8_G128_F16", sym=False, desc_act=True),
    "gptq-2-bit-256": gptq(2, 256, "INT2_G128_F16", sym=False),
    "gptq-3-bit": gptq(3, 32, "INT3_G32_F16", "quantize_config.json", sym=False),
    "gptq-act-order": gptq(4, 128, "INT4_G128_F16", sym=False, desc_act=True),
    "gptq-3-bit-act-order": gptq(3, 64, "INT3_G64_F16", sym=True, desc_act=True),
    "packed": packed(4, "INT4_G64_F32", group_size=64),
    "packed-zeros": packed(4, "INT4_G32_F32", group_size=32, symmetric=False),
    "packed-act-order": shuffled(packed(4, "INT4_G32_F32", group_size=32, symmetric=False)),
    "packed-8-bit-rows": packed(8, "INT8_G128_F32", strategy="channel"),
    "int8": compressed("int-quantized", "INT8_G128_F32", num_bits=8, strategy="channel"),
    "nvfp4": NVFP4,
    "mxfp4": fp4("MXFP4", strategy="group", group_size=32, scale_dtype=torch.uint8),
    "fp8-tensor": fp8(strategy="tensor"),
    "fp8-rows": fp8(strategy="channel"),
    "fp8-blocks": FP8_BLOCKS,
    "fp8-deepseek": changed(
        FP8_BLOCKS,
        {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
        lambda parts: {"weight": parts["weight"], "weight_scale_inv": parts["weight_scale"]},
    ),
    "fp8-fbgemm": changed(fp8(strategy="channel"), {"quant_method": "fbgemm_fp8"}, dict),
    "fp8-modelopt": changed(
        fp8(strategy="tensor"),
        {"quant_method": "modelopt", "quant_algo": "FP8"},
        lambda parts: parts | {"k_scale": torch.tensor(1.0), "input_scale": torch.tensor(2.0)},
    ),
    "nvfp4-modelopt": changed(
        NVFP4,
        {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4"}},
        as_modelopt,
        file="hf_quant_config.json",
    ),
}


def write_quantised(model: Any, scheme: Scheme, folder: Path) -> tuple[Path, Path]:
    """Returns the quantised folder, and its twin in floats."""
    torch.manual_seed(3)
    quantised, twin = save_model(model, folder / "quantised"), save_model(model, folder / "twin")
    floats = {name: t.clone() for name, t in load_file(twin / "model.safetensors").items()}
    tensors = {}
    for name in [name for name in floats if name.endswith("_proj.weight")]:
        parts, floats[name] = scheme.quantise(floats[name])
        tensors |= {name.removesuffix("weight") + end: t.contiguous() for end, t in parts.items()}
    tensors |= {name: t for name, t in floats.items() if not name.endswith("_proj.weight")}
    save_file(tensors, quantised / "model.safetensors")
    save_file({name: t.contiguous() for name, t in floats.items()}, twin / "model.safetensors")
    if scheme.file:
        (quantised / scheme.file).write_text(json.dumps(scheme.settings))
    else:
        edit_json(quantised / "config.json", quantization_config=scheme.settings)
    return quantised, twin
