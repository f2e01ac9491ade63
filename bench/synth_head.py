#!/usr/bin/env python3
"""Write a GGUF file with a draft head's real shape and random weights, for bench/draft_heads.c.

synth_head.py qwen2.5-1.5b out.gguf    EAGLE-3, for that model of synth_gguf.py
synth_head.py qwen3.5-4b out.gguf      the whole model, with its multi-token prediction
"""

import sys
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Type
from synth_gguf import SHAPES, Shape, Writer, add_model, add_vocabulary

QWEN3_5 = {"qwen3.5-4b": Shape("qwen35", 32, 2560, 16, 4, 256, 9216, 248320)}
EAGLE_VOCABULARY = 32000


def with_mtp(s: Shape) -> Writer:
    out = Writer(s, None)
    add_vocabulary(out, s.vocab)
    add_model(out, s)
    out.kv_data[0][f"{s.arch}.block_count"].value += 1
    out.add_nextn_predict_layers(1)
    out.prefix = f"blk.{s.layers}."
    out.norms(s.hidden, "attn_norm", "post_attention_norm")
    out.norms(s.hidden, "nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm")
    out.matrix("nextn.eh_proj", s.hidden, 2 * s.hidden)
    out.attention(is_gated=True)
    out.norms(s.head_dim, "attn_q_norm", "attn_k_norm")
    out.feed_forward("", s.ffn)
    return out


def eagle3_for(s: Shape) -> Writer:
    out = Writer(s._replace(arch="eagle3"), None)
    out.add_context_length(32768)
    out.add_block_count(1)
    out.add_embedding_length(s.hidden)
    out.add_feed_forward_length(s.ffn)
    out.add_head_count(s.heads)
    out.heads()
    out.add_layer_norm_rms_eps(1e-6)
    out.add_array("eagle3.target_layers", [2, s.layers // 2, s.layers - 3])
    known = np.arange(EAGLE_VOCABULARY, dtype=np.int64)
    out.arrays[out.reserve("d2t", known.shape, Type.I64)] = known
    out.matrix("fc", s.hidden, 3 * s.hidden)
    out.norms(s.hidden, "output_norm")
    out.matrix("output", EAGLE_VOCABULARY, s.hidden, kind=Type.Q6_K)
    out.prefix = "blk.0."
    out.norms(s.hidden, "attn_norm", "attn_norm_2", "ffn_norm")
    for part, heads in (("q", s.heads), ("k", s.kv_heads), ("v", s.kv_heads)):
        out.matrix(f"attn_{part}", heads * s.head_dim, 2 * s.hidden)
    out.matrix("attn_output", s.hidden, s.heads * s.head_dim)
    out.feed_forward("", s.ffn)
    return out


def main() -> None:
    dense = {name: shape for name, shape in SHAPES.items() if not shape.experts}
    if len(sys.argv) != 3 or sys.argv[1] not in dense | QWEN3_5:
        sys.exit(f"usage: synth_head.py {{{'|'.join(dense | QWEN3_5)}}} OUT.gguf")
    name = sys.argv[1]
    out = with_mtp(QWEN3_5[name]) if name in QWEN3_5 else eagle3_for(dense[name])
    out.write(Path(sys.argv[2]))


if __name__ == "__main__":
    main()
