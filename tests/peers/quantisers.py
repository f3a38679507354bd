"""Each format by its makers' library: from a matrix to its module's tensors, and to the matrix that those mean."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from compressed_tensors import compressors
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, dequantize, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

Stored = tuple[dict[str, torch.Tensor], torch.Tensor]
GROUP = 32


def scheme_of(weights: Any) -> Any:
    """`weights` is the name of a preset, or the arguments of a scheme."""
    if isinstance(weights, str):
        return preset_name_to_scheme(weights, ["Linear"])
    return QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**weights))


def compressed(compressor: Any, weights: Any, weight: torch.Tensor) -> Stored:
    scheme = scheme_of(weights)
    args = scheme.weights
    groups = (
        weight.view(1, 1, -1)
        if args.strategy == "tensor"
        else weight.view(len(weight), -1, args.group_size or weight.shape[1])
    )
    whole = generate_gparam(weight.min(), weight.max()) if args.strategy == "tensor_group" else None
    scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), args, global_scale=whole)
    given = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
    tensors = compressor.compress(given | ({} if whole is None else {"weight_global_scale": whole}), scheme)
    if whole is None:
        return tensors, compressor.decompress(dict(tensors), scheme)["weight"].float()
    # `decompress` would round NVFP4 to bf16.
    codes = unpack_fp4_from_uint8(tensors["weight_packed"], *weight.shape, dtype=torch.float32)
    return tensors, dequantize(
        codes, tensors["weight_scale"].float(), args=args, global_scale=whole, dtype=torch.float32
    )


def modelopt_nvfp4(weight: torch.Tensor) -> Stored:
    codes, scale, whole = NVFP4QTensor.quantize(weight, 16)
    meant = codes.dequantize(dtype=torch.float32, scale=scale, double_scale=whole, block_sizes={-1: 16})
    return {
        "weight": codes._quantized_data,
        "weight_scale": scale,
        "weight_scale_2": whole,
        "input_scale": torch.tensor(3.0),
    }, meant


def modelopt_smoothed(weight: torch.Tensor) -> Stored:
    """Its layer multiplies the input by `pre_quant_scale`."""
    factors = torch.linspace(0.5, 2, weight.shape[1])
    tensors, meant = modelopt_nvfp4(weight / factors)
    return tensors | {"pre_quant_scale": factors}, meant * factors


def modelopt_fp8(blocks: dict[int, int] | None, weight: torch.Tensor) -> Stored:
    codes, scale = FP8QTensor.quantize(weight, block_sizes=blocks)
    meant = codes.dequantize(dtype=torch.float32, scale=scale, block_sizes=blocks)
    return {"weight": codes._quantized_data, "weight_scale": scale[:, None, :, None] if blocks else scale}, meant


def asymmetric(weight: torch.Tensor, bits: int) -> tuple[torch.nn.Linear, torch.Tensor, torch.Tensor]:
    """A layer with that weight, and a scale and a zero point for each group of each row."""
    layer = torch.nn.Linear(*reversed(weight.shape), bias=False)
    layer.weight.data = weight
    low, high = weight.view(len(weight), -1, GROUP).aminmax(dim=-1)
    scales = (high - low) / (2**bits - 1)
    return layer, scales, (-low / scales).round()


def awq(weight: torch.Tensor) -> Stored:
    layer, scales, zeros = asymmetric(weight, 4)
    packed = WQLinear_GEMM.from_linear(
        layer, 4, GROUP, scales=scales.T.contiguous(), zeros=zeros.T.contiguous(), device="cpu"
    )
    return packed.state_dict(), dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, GROUP).T


def gptq(module: Any, bits: int, is_reordered: bool, weight: torch.Tensor) -> Stored:
    layer, scales, zeros = asymmetric(weight, bits)
    packed = module.QuantLinear(bits, GROUP, layer.in_features, layer.out_features, False)
    packed.device = "cpu"
    packed.pack(layer, scales, zeros, None, device="cpu")
    # Its forward pass takes `g_idx` only where the layer does not widen.
    if is_reordered and layer.out_features <= layer.in_features:
        packed.register_buffer("g_idx", (torch.randperm(layer.in_features) // GROUP).int())
    tensors = {name: tensor.clone() for name, tensor in packed.state_dict().items()}
    return tensors, packed.float()(torch.eye(layer.in_features)).T


def by_compressed_tensors(
    form: str, compressor: Any, weights: Any
) -> tuple[dict[str, Any], Callable[[torch.Tensor], Stored]]:
    group = {"targets": ["Linear"], "weights": scheme_of(weights).weights.model_dump(mode="json")}
    config = {"quant_method": "compressed-tensors", "format": form, "config_groups": {"group_0": group}}
    return config, partial(compressed, compressor, weights)


PACKED = partial(by_compressed_tensors, "pack-quantized", compressors.PackedQuantizationCompressor)
GROUPED = {"strategy": "group", "group_size": GROUP}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP}
# By name: the `quantization_config`, and the quantiser.
FORMATS = {
    "modelopt nvfp4": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, modelopt_nvfp4),
    "modelopt nvfp4, undeclared": (None, modelopt_nvfp4),
    "modelopt nvfp4, smoothed": ({"quant_algo": "NVFP4_AWQ"}, modelopt_smoothed),
    "modelopt fp8": ({"quant_algo": "FP8"}, partial(modelopt_fp8, None)),
    "modelopt fp8 blocks": ({"quant_algo": "FP8_PB_WO"}, partial(modelopt_fp8, {-1: 128, -2: 128})),
    "nvfp4": by_compressed_tensors("nvfp4-pack-quantized", compressors.NVFP4PackedCompressor, "NVFP4A16"),
    "mxfp4": by_compressed_tensors("mxfp4-pack-quantized", compressors.MXFP4PackedCompressor, "MXFP4A16"),
    "int4": PACKED(GROUPED | {"num_bits": 4}),
    "int4, asymmetric": PACKED(GROUPED | {"num_bits": 4, "symmetric": False}),
    "int8, packed": PACKED({"num_bits": 8, "strategy": "channel", "symmetric": False}),
    "int8": by_compressed_tensors("int-quantized", compressors.IntQuantizationCompressor, "W8A8"),
    "int8, asymmetric": by_compressed_tensors(
        "naive-quantized", compressors.NaiveQuantizationCompressor, GROUPED | {"num_bits": 8, "symmetric": False}
    ),
    "naive fp8": by_compressed_tensors("naive-quantized", compressors.NaiveQuantizationCompressor, "FP8"),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM"}, awq),
    "gptq": (GPTQ, partial(gptq, qlinear_torch_zp, 4, False)),
    "gptq, reordered": (GPTQ | {"desc_act": True}, partial(gptq, qlinear_torch_zp, 4, True)),
    "gptq, 8 bits, reordered": ({"quant_method": "gptq", "bits": 8}, partial(gptq, qlinear_torch_zp, 8, True)),
    "gptq_v2": (GPTQ | {"checkpoint_format": "gptq_v2"}, partial(gptq, qlinear_torch, 4, False)),
}
