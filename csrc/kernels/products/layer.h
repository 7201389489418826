// A layer of experts as two products and a weighted sum. For launchers.
#pragma once

#include "arguments.h"

namespace products {

// `up` is gated, and writes what `down` reads. That writes a row of fp32 for each slot, which `sum` adds.
struct Layer {
  Product up, down;
  experts::CombineParams sum;
};

// Launches all three. Its arena has 128 bytes for each slot, 16 for each expert, 1024 more, and room to prepare either
// x.
using RunLayer = al_status(const Layer& layer, Arena arena, al_stream stream);

// After `most_slots` come the arguments of al_moe. More slots than that are taken in parts.
inline al_status run_layer(RunLayer* run, i64 most_slots, i64 tokens, i64 hidden, i64 inner, i64 experts, i64 top_k,
                           void* out, const i64* out_strides, const void* x, const i64* x_layout, const void* gate_up,
                           const void* gate_up_scale, const i64* gate_up_layout, const i32* gate_up_order,
                           const void* down, const void* down_scale, const i64* down_layout, const i32* down_order,
                           const void* ids, const i64* ids_strides, int ids_are_int64, const void* weights,
                           const i64* weights_strides, int weights_are_float32, int activation, float limit,
                           void* workspace, i64 workspace_bytes, al_stream stream) {
  if (sizeof(InputElement) != 2 || tokens < 0 || !are_lengths(hidden, 2 * inner) || !are_lengths(experts, top_k)) {
    return AL_INVALID_ARGUMENT;
  }
  if (tokens == 0 || hidden == 0) return AL_OK;
  Product up = {}, back = {};
  up.weight = scaled<WeightElement>(gate_up, gate_up_scale, gate_up_layout);
  up.x = scaled<InputElement>(x, nullptr, x_layout);
  up.order = gate_up_order, up.outputs = 2 * inner, up.k = hidden, up.slots_per_input = top_k;
  up.gated = true, up.activation = {activation, limit};
  back.weight = scaled<WeightElement>(down, down_scale, down_layout);
  back.outputs = hidden, back.k = inner;
  read_prepared(back, static_cast<T*>(workspace));
  back.order = down_order;
  const i64 needed = al::min(tokens * top_k, most_slots) * (256 + 6 * hidden + 4 * inner) + 16 * experts + 2048;
  if (!experts::is_activation(activation) || top_k < 1 || top_k > experts::kMostSlots || !out || !ids || !weights ||
      !is_valid(up, experts) || !is_valid(back, experts) || !holds(workspace, workspace_bytes, needed)) {
    return AL_INVALID_ARGUMENT;
  }

  const i64 most = most_slots / top_k;
  for (i64 first = 0; first < tokens; first += most) {
    const int count = al::min(tokens - first, most), slots = count * top_k;
    Arena arena{static_cast<char*>(workspace)};
    T* activated = arena.take<T>(i64(slots) * prepared_pitch(inner));
    float* partials = arena.take<float>(i64(slots) * experts::partial_pitch(hidden));
    const experts::Choices choices{from_row(table(ids, ids_strides, ids_are_int64), first, 4), int(experts),
                                   int(top_k)};
    Layer layer{up,
                back,
                {choices, from_row(table(weights, weights_strides, weights_are_float32), first),
                 from_row(table(out, out_strides, false), first), partials, int(hidden)}};
    layer.up.x.data += first * up.x.row;
    layer.up.slots = layer.down.slots = slots, layer.up.choices = layer.down.choices = choices;
    layer.down.x.data = reinterpret_cast<const InputElement*>(activated);
    layer.up.out = {activated, prepared_pitch(inner), 1, false};
    layer.down.out = {partials, experts::partial_pitch(hidden), 1, true};
    if (const al_status status = run(layer, arena, stream)) return status;
  }
  return AL_OK;
}

}  // namespace products
