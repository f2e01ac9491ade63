"""Prints src/quant/codebook_tables.c from the codebooks that the gguf package holds."""

import numpy as np
from gguf import quants

HEAD = """\
/* The codebooks of the IQ types, as codebook.h packs them. Written by tools/make_codebooks.py.
 *
 * The entries are facts of the GGUF format. Iwan Kawrakow chose them for llama.cpp, and they are
 * read here from its `gguf` package (MIT licence, copyright the ggml authors). */
#include "quant/codebook.h"

// clang-format off"""
CODEBOOKS = {
    "iq1": quants.IQ1_S,
    "iq2_xxs": quants.IQ2_XXS,
    "iq2_xs": quants.IQ2_XS,
    "iq2_s": quants.IQ2_S,
    "iq3_xxs": quants.IQ3_XXS,
    "iq3_s": quants.IQ3_S,
}
PER_LINE = 12


def packed_entries(name: str) -> list[int]:
    """A value's level is its rank among those that the codebook uses."""
    kind = CODEBOOKS[name]
    kind.init_grid()  # type: ignore[no-untyped-call]
    grid = np.asarray(kind.grid)[0, 0]
    levels = np.searchsorted(np.unique(grid), grid)
    shifts = np.arange(0, 16, 16 // grid.shape[1])
    return [int(entry) for entry in (levels << shifts).sum(axis=1)]


def source() -> str:
    lines = [HEAD]
    for name in CODEBOOKS:
        entries = [f"0x{entry:04x}," for entry in packed_entries(name)]
        lines.append(f"const uint16_t {name}_entries[{len(entries)}] = {{")
        for at in range(0, len(entries), PER_LINE):
            lines.append("    " + " ".join(entries[at : at + PER_LINE]))
        lines.append("};")
    return "\n".join([*lines, "// clang-format on", ""])


if __name__ == "__main__":
    print(source(), end="")
