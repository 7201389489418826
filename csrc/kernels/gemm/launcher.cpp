// The C ABI: turns its arguments into products, and launches them.
#include "../products/layer.h"
#include "dispatch.h"

namespace {

using namespace gemm;

al_status launch(const Params& p, const Choice& choice, int units, al_stream stream) {
  if constexpr (al::kGpu) {
    return launch_on_gpu(p, choice, stream);
  } else {
    return launch_on_cpu(p, units, stream);
  }
}

// Sorts the slots by expert, gathers their rows of x, and runs both products over the sorted rows.
al_status run_experts(const Layer& layer, Arena arena, al_stream stream) {
  int units;
  if (const al_status status = al::compute_units(&units)) return status;
  Params up = {}, down = {};
  static_cast<Product&>(up) = layer.up, static_cast<Product&>(down) = layer.down;
  const int slots = up.slots;
  i32* counts = arena.take<i32>(al::max(up.choices.experts, 1));
  up.sorted = down.sorted = {arena.take<i32>(slots), arena.take<i32>(slots), arena.take<experts::Batch>(slots),
                             arena.take<i32>(1)};
  experts::CombineParams sum = layer.sum;
  sum.places = up.sorted.places;
  T* scratch = arena.take<T>(0);

  // The batches are cut once, so the down product takes the first one's tile if it can, and else they fit the narrower.
  const auto choice_for = [&](Params p, i64 tile) {
    const i64 forced[AL_GEMM_FIELDS] = {-1, tile, -1, -1};
    read_prepared(p, scratch);
    return al::kGpu && p.outputs ? choose(p, {units, 0, forced}) : Choice{};
  };
  const auto width = [](const Choice& choice) {
    return choice.built ? choice.built->tile.tokens : al::kGpu ? 256 : kCpuTokens;
  };
  const Choice first = choice_for(up, -1);
  Choice second = choice_for(down, -1);
  if (first.built && second.built && first.built->tile.for_case == second.built->tile.for_case)
    second = choice_for(down, first.built - kTiles);
  al_status status =
      experts::sort({up.choices, slots, al::min(width(first), width(second)), counts, up.sorted}, stream);
  if (!status) status = prepare(up, up.sorted.slots, scratch, stream);
  if (!status && up.outputs) status = launch(up, first, units, stream);
  if (!status && down.order) status = prepare(down, down.sorted.slots, scratch, stream);
  if (!status) status = launch(down, second, units, stream);
  return status ? status : experts::combine(sum, slots / up.choices.top_k, stream);
}

}  // namespace

al_status al_gemm(int64_t tokens, int64_t outputs, int64_t k, void* out, const int64_t* out_strides, int out_is_float32,
                  const void* x, const void* x_scale, const int64_t* x_layout, const void* weight,
                  const void* weight_scale, const int64_t* weight_layout, const int32_t* order, const void* bias,
                  const int64_t* bias_strides, int bias_is_float32, const void* gate, int64_t gate_stride,
                  int gate_is_float32, int silu, void* workspace, int64_t workspace_bytes, const int64_t* choice,
                  al_stream stream) {
  if (tokens < 0 || !are_lengths(outputs, k)) return AL_INVALID_ARGUMENT;
  if (tokens == 0 || outputs == 0) return AL_OK;
  const i64 most = 1 << 15, prepared_bytes = order || silu ? 2 * tokens * prepared_pitch(k) : 0;
  Params p = {};
  if (!read_linear(p, outputs, k, out, out_strides, out_is_float32, x, x_scale, x_layout, weight, weight_scale,
                   weight_layout, order, bias, bias_strides, bias_is_float32, gate, gate_stride, gate_is_float32,
                   silu) ||
      (prepared_bytes && !holds(workspace, workspace_bytes, prepared_bytes))) {
    return AL_INVALID_ARGUMENT;
  }
  Limits limits{0, holds(workspace, workspace_bytes, 0) ? workspace_bytes - prepared_bytes : 0, choice};
  p.partials = reinterpret_cast<float*>(static_cast<char*>(workspace) + prepared_bytes);
  al_status status = al::compute_units(&limits.units);
  for (i64 first = 0; first < tokens && !status; first += most) {
    Params part = p;
    keep_tokens(part, first, al::min(tokens - first, most));
    if (order || silu) status = prepare(part, nullptr, static_cast<T*>(workspace), stream);
    if (!status) status = launch(part, al::kGpu ? choose(part, limits) : Choice{}, limits.units, stream);
  }
  return status;
}

al_status al_gemm_moe(int64_t tokens, int64_t hidden, int64_t inner, int64_t experts, int64_t top_k, void* out,
                      const int64_t* out_strides, const void* x, const int64_t* x_layout, const void* gate_up,
                      const void* gate_up_scale, const int64_t* gate_up_layout, const int32_t* gate_up_order,
                      const void* down, const void* down_scale, const int64_t* down_layout, const int32_t* down_order,
                      const void* ids, const int64_t* ids_strides, int ids_are_int64, const void* weights,
                      const int64_t* weights_strides, int weights_are_float32, int activation, float limit,
                      void* workspace, int64_t workspace_bytes, al_stream stream) {
  return run_layer(run_experts, AL_GEMM_MOE_MOST_SLOTS, tokens, hidden, inner, experts, top_k, out, out_strides, x,
                   x_layout, gate_up, gate_up_scale, gate_up_layout, gate_up_order, down, down_scale, down_layout,
                   down_order, ids, ids_strides, ids_are_int64, weights, weights_strides, weights_are_float32,
                   activation, limit, workspace, workspace_bytes, stream);
}
