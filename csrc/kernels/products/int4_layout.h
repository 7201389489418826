// The packed form of 4-bit weights. docs/linear.md describes it.
#pragma once

namespace products {

constexpr int kInt4Block = 128;     // columns whose words are interleaved; a row is padded to whole blocks
constexpr int kInt4ScaleRows = 16;  // rows whose scales for one group lie together

}  // namespace products
