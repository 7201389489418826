// The C ABI: checks its arguments, and takes their rows in parts that the workspace holds.
#include <aiter_lite/exl3.h>

#include "steps.h"

namespace {

using namespace exl3;
using products::holds;

static_assert(sizeof(Format) == 8 * AL_EXL3_FORMAT_FIELDS && int(kMul1) == AL_EXL3_MUL1 && int(kMcg) == AL_EXL3_MCG);

constexpr i64 kMostLength = 1 << 24, kMostExperts = 1 << 16, kMostRows = 1 << 30;

bool is_aligned(const void* data) { return !al::kGpu || al::is_aligned(data); }

Values values(const void* data, const i64* layout, i64 first_row, i64 columns) {
  if (!data) return {};
  const i64 row = layout[AL_EXL3_ROW_STRIDE];
  return {products::from_row(products::table(data, layout, layout[AL_EXL3_DTYPE] == AL_EXL3_FLOAT32), first_row),
          layout[AL_EXL3_DTYPE] == AL_EXL3_BFLOAT16,
          layout[AL_EXL3_COLUMN_STRIDE] == 1 && (row | columns) % 8 == 0 && is_aligned(data)};
}

bool read_layers(Layers& layers, int sides, i64 outputs, i64 k, const void* trellis, const void* formats,
                 const void* suh, const void* svh, const void* bias) {
  layers = {static_cast<const u16*>(trellis),
            static_cast<const Format*>(formats),
            {},
            static_cast<const f16*>(suh),
            static_cast<const f16*>(svh),
            static_cast<const f16*>(bias),
            sides,
            int(k),
            int(outputs)};
  return trellis && formats && suh && svh && is_aligned(trellis) && is_aligned(suh) && is_aligned(svh) &&
         is_aligned(bias) && (sides == 1 || sides == 2) && k > 0 && k <= kMostLength && outputs > 0 &&
         outputs <= kMostLength && most_rows(layers, experts::kMostSlots) == experts::kMostSlots;
}

Format format_of(const i64* fields) {
  return {fields[AL_EXL3_OFFSET], fields[AL_EXL3_TILE_ROW], fields[AL_EXL3_HALF_BITS], fields[AL_EXL3_CODEBOOK]};
}

bool is_length(i64 length) { return length > 0 && length <= kMostLength; }

template <class... Pointers>
bool are_aligned(Pointers... pointers) {
  return ((pointers && is_aligned(pointers)) && ...);
}

bool is_valid(const Format& format) {
  const i64 bits = format.half_bits;
  return (format.offset | format.tile_row) % 8 == 0 && format.tile_row >= 0 && format.tile_row < 1 << 30 && bits >= 2 &&
         bits <= 16 && format.codebook >= k3Inst && format.codebook <= kMul1 &&
         (bits % 2 == 0 || (bits < 8 && format.codebook == kMul1));
}

i64 routing_bytes(i64 rows, i64 inner, i64 experts) { return rows * (4 * inner + 64) + 4 * experts + 1024; }

Routed routed(Arena& arena, int rows, int experts, int portable) {
  return {kind_for(rows, experts, portable),
          rows,
          experts,
          {arena.take<i32>(rows), arena.take<i32>(rows), arena.take<experts::Batch>(rows), arena.take<i32>(1),
           arena.take<i32>(rows)}};
}

}  // namespace

int64_t al_exl3_uses_matrix(int portable) { return kind_for(1, 1, portable) != kPortable; }

al_status al_exl3_linear(int64_t tokens, int64_t outputs, int64_t k, void* out, const int64_t* out_layout,
                         const void* x, const int64_t* x_layout, const void* trellis, const int64_t* format,
                         const void* suh, const void* svh, const void* own_bias, const void* bias,
                         const int64_t* bias_layout, const void* gate, const int64_t* gate_layout, int silu,
                         int portable, void* workspace, int64_t workspace_bytes, al_stream stream) {
  if (AL_DECODED) return AL_NO_KERNEL;
  Layers layer;
  if (tokens < 0 || !read_layers(layer, 1, outputs, k, trellis, format, suh, svh, own_bias)) return AL_INVALID_ARGUMENT;
  layer.formats = nullptr;
  layer.format = format_of(format);
  const i64 most = most_rows(layer, AL_EXL3_MOST_TOKENS);
  if (tokens == 0) return AL_OK;
  if (!out || !x || !is_valid(layer.format) ||
      !holds(workspace, workspace_bytes, workspace_for(layer, al::min(tokens, most))))
    return AL_INVALID_ARGUMENT;
  al_status status = AL_OK;
  for (i64 first = 0; first < tokens && !status; first += most) {
    const int rows = al::min(tokens - first, most);
    Steps steps(layer, {kind_for(rows, 1, portable), rows, 1, {}}, {static_cast<char*>(workspace)}, stream);
    status = steps.multiply({{}, values(x, x_layout, first, k), bool(silu), nullptr, al::Divisor::of(1), rows, 0, 0});
    if (!status)
      status = steps.finish(values(out, out_layout, first, outputs), values(bias, bias_layout, first, outputs),
                            values(gate, gate_layout, first, 1), {});
  }
  return status;
}

al_status al_exl3_decode(int64_t outputs, int64_t k, void* decoded, const void* trellis, const int64_t* format,
                         al_stream stream) {
  if (!AL_DECODED) return AL_NO_KERNEL;
  const DecodeParams p{static_cast<f16*>(decoded), static_cast<const u16*>(trellis), format_of(format),
                       u32(al::ceil_div(k, kSpan))};
  if (!is_length(outputs) || !is_length(k) || !are_aligned(decoded, trellis) || !is_valid(p.format))
    return AL_INVALID_ARGUMENT;
  al::Grid grid{al::ceil_div(outputs, kSpan) * p.k_spans, kDecodeThreads};
  grid.bytes = 8 * outputs * k;
  return al::launch(exl3_decode, grid, stream, p);
}

al_status al_exl3_rotate(int64_t tokens, int64_t k, void* rotated, void* notes, const void* x, const int64_t* x_layout,
                         const void* suh, int silu, al_stream stream) {
  if (tokens < 0 || !al::is_aligned(notes) || !is_length(k) || (tokens && !(x && are_aligned(rotated, notes, suh))))
    return AL_INVALID_ARGUMENT;
  const Layers layer{nullptr, nullptr, {}, static_cast<const f16*>(suh), nullptr, nullptr, 1, int(k), 1};
  al_status status = AL_OK;
  for (i64 first = 0; first < tokens && !status; first += AL_EXL3_MOST_SLOTS) {
    const int rows = al::min<i64>(tokens - first, AL_EXL3_MOST_SLOTS);
    const Steps steps(layer, rows, static_cast<f16*>(rotated) + first * layer.k_spans() * kSpan,
                      static_cast<Note*>(notes) + first, nullptr, stream);
    status = steps.rotate({{}, values(x, x_layout, first, k), bool(silu), nullptr, al::Divisor::of(1), rows, 0, 0}, 0);
  }
  return status;
}

al_status al_exl3_finish(int64_t tokens, int64_t outputs, void* out, const int64_t* out_layout, const void* sums,
                         const void* notes, const void* svh, const void* own_bias, const void* bias,
                         const int64_t* bias_layout, const void* gate, const int64_t* gate_layout, al_stream stream) {
  if (tokens < 0 || !is_length(outputs) || !is_aligned(own_bias) || !al::is_aligned(notes) ||
      (tokens && !(out && are_aligned(sums, notes, svh))))
    return AL_INVALID_ARGUMENT;
  const Layers layer{
      nullptr, nullptr, {},          nullptr, static_cast<const f16*>(svh), static_cast<const f16*>(own_bias),
      1,       1,       int(outputs)};
  al_status status = AL_OK;
  for (i64 first = 0; first < tokens && !status; first += AL_EXL3_MOST_SLOTS) {
    const Steps steps(layer, al::min<i64>(tokens - first, AL_EXL3_MOST_SLOTS), nullptr,
                      static_cast<Note*>(const_cast<void*>(notes)) + first,
                      static_cast<float*>(const_cast<void*>(sums)) + first * layer.output_spans() * kSpan, stream);
    status = steps.finish(values(out, out_layout, first, outputs), values(bias, bias_layout, first, outputs),
                          values(gate, gate_layout, first, 1), {});
  }
  return status;
}

al_status al_exl3_moe(int64_t tokens, int64_t hidden, int64_t inner, int64_t experts, int64_t top_k, void* out,
                      const int64_t* out_layout, const void* x, const int64_t* x_layout, const void* gate_up,
                      const void* gate_up_formats, const void* gate_up_suh, const void* gate_up_svh,
                      const void* gate_up_bias, const void* down, const void* down_formats, const void* down_suh,
                      const void* down_svh, const void* down_bias, const void* ids, const int64_t* ids_strides,
                      int ids_are_int64, const void* weights, const int64_t* weights_layout, int activation,
                      float limit, int portable, void* workspace, int64_t workspace_bytes, al_stream stream) {
  if (AL_DECODED) return AL_NO_KERNEL;
  Layers up, back;
  if (tokens < 0 || experts < 1 || experts > kMostExperts || top_k < 1 || top_k > experts::kMostSlots ||
      !experts::is_activation(activation) ||
      !read_layers(up, 2, inner, hidden, gate_up, gate_up_formats, gate_up_suh, gate_up_svh, gate_up_bias) ||
      !read_layers(back, 1, hidden, inner, down, down_formats, down_suh, down_svh, down_bias)) {
    return AL_INVALID_ARGUMENT;
  }
  if (tokens == 0) return AL_OK;
  const i64 most = most_rows(up, AL_EXL3_MOST_SLOTS) / top_k, most_slots = al::min(tokens, most) * top_k;
  const i64 needed = workspace_for(up, most_slots) + routing_bytes(most_slots, inner, experts);
  if (!out || !x || !ids || !weights || !holds(workspace, workspace_bytes, needed)) return AL_INVALID_ARGUMENT;
  al_status status = AL_OK;
  for (i64 first = 0; first < tokens && !status; first += most) {
    const int count = al::min(tokens - first, most), rows = count * top_k, pitch = (inner + 7) / 8 * 8;
    const products::Table all_ids = products::table(ids, ids_strides, ids_are_int64);
    const experts::Choices choices{products::from_row(all_ids, first, 4), int(experts), int(top_k)};
    Arena arena{static_cast<char*>(workspace)};
    const Routed batches = routed(arena, rows, experts, portable);
    i32* counts = arena.take<i32>(experts);
    const Values activated{{arena.take<float>(i64(rows) * pitch), pitch, 1, true}, false, inner == pitch};
    Steps first_half(up, batches, arena, stream), second_half(back, batches, arena, stream);
    status = experts::sort({choices, rows, batch_rows(batches.kind), counts, batches.sorted}, stream);
    if (!status)
      status = first_half.multiply(
          {{}, values(x, x_layout, first, hidden), false, batches.sorted.slots, al::Divisor::of(top_k), count, 0, 0});
    if (!status) status = first_half.finish(activated, {}, {}, {activation, limit});
    if (!status) status = second_half.multiply({{}, activated, false, nullptr, al::Divisor::of(1), rows, 0, 0});
    if (!status)
      status = second_half.combine(values(out, out_layout, first, hidden),
                                   values(weights, weights_layout, first, top_k), choices);
  }
  return status;
}

al_status al_exl3_grouped(int64_t rows, int64_t outputs, int64_t k, int64_t experts, int sides, void* out,
                          const int64_t* out_layout, const void* x, const int64_t* x_layout, int64_t x_rows,
                          const void* trellis, const void* formats, const void* suh, const void* svh,
                          const void* own_bias, const int32_t* bounds, const int32_t* row_index, int64_t index_count,
                          int64_t row_offset, int activation, float limit, int portable, void* workspace,
                          int64_t workspace_bytes, al_stream stream) {
  if (AL_DECODED) return AL_NO_KERNEL;
  Layers layers;
  if (rows < 0 || row_offset < 0 || rows > kMostRows || row_offset > kMostRows - rows || x_rows < 0 ||
      x_rows > kMostRows || experts < 1 || experts > kMostExperts || !experts::is_activation(activation) ||
      (row_index ? index_count < row_offset + rows : x_rows < rows) ||
      !read_layers(layers, sides, outputs, k, trellis, formats, suh, svh, own_bias)) {
    return AL_INVALID_ARGUMENT;
  }
  if (rows == 0) return AL_OK;
  const i64 most = al::min(rows, most_rows(layers, AL_EXL3_MOST_SLOTS));
  if (!out || (!x && x_rows) || !bounds ||
      !holds(workspace, workspace_bytes, workspace_for(layers, most) + routing_bytes(most, 0, experts)))
    return AL_INVALID_ARGUMENT;
  al_status status = AL_OK;
  for (i64 first = 0; first < rows && !status; first += most) {
    const int count = al::min(rows - first, most), sorted_first = row_offset + first;
    Arena arena{static_cast<char*>(workspace)};
    const Routed batches = routed(arena, count, experts, portable);
    Steps steps(layers, batches, arena, stream);
    al::Grid grid{experts, experts::kThreads};
    grid.early_start = true, grid.bytes = experts * experts;
    status = al::launch(
        exl3_cut, grid, stream,
        {bounds, int(experts), sorted_first, count, batch_rows(batches.kind), batches.most_batches(), batches.sorted});
    if (!status)
      status = steps.multiply({{},
                               values(x, x_layout, row_index ? 0 : first, k),
                               false,
                               row_index ? row_index + sorted_first : nullptr,
                               al::Divisor::of(1),
                               int(x_rows),
                               0,
                               0});
    if (!status) status = steps.finish(values(out, out_layout, first, outputs), {}, {}, {activation, limit});
  }
  return status;
}
