// The blocks that share a scale.
#pragma once

namespace jax_ext::gemm {

constexpr int kBlock = 128;  // Elements along a side.

// A group's rows are cut into blocks of tokens from its first. This numbers the block that starts
// at `row`. Each group gains a spare number, so no two meet and no table is needed.
constexpr int token_block(int group, int row) { return row / kBlock + group; }

}  // namespace jax_ext::gemm
