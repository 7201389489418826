// The C ABI: turns its arguments into products, and launches them.
#include <aiter_lite/skinny_gemm.h>

#include "../products/layer.h"
#include "dispatch.h"

namespace {

using namespace skinny;

static_assert(experts::kMostSlots == AL_MOE_MOST_SLOTS);

// Routing, the gated product, the down product and the weighted sum.
al_status run_experts(const Layer& layer, Arena arena, al_stream stream) {
  Params up = {}, down = {};
  static_cast<Product&>(up) = layer.up, static_cast<Product&>(down) = layer.down;
  const experts::Choices& choices = up.choices;
  const int slots = up.slots, tokens = slots / choices.top_k;
  const bool routed = tokens > 1 && 4 * slots > choices.experts;  // else the few repeats find their expert in a cache
  auto* groups = arena.take<experts::Group>(slots);  // they are read early, so no cache line may hold a result too
  T* scratch = arena.take<T>(0);

  // The rows are asked about a batch that few experts will exceed, and about the rows of all that may be active.
  const int active = al::min(slots, choices.experts);
  const i64 usual = al::min<i64>(routed ? tokens : 1, 4 * al::ceil_div(slots, al::max(choices.experts, 1)));
  const Choice first = choose(up, usual, i64(up.outputs) * active, true);
  const Choice second = choose(down, usual, i64(down.outputs) * active, true);
  const int batch_slots = al::min(routed ? tokens : 1, al::min(first.batch_slots(), second.batch_slots()));
  const int batches = experts::most_groups(slots, choices.experts, batch_slots);
  Params* const both[] = {&up, &down};
  for (Params* p : both) {
    p->batch_slots = batch_slots, p->batches = batches;
    p->groups = routed ? groups : nullptr;
  }
  // A kernel starts only when the one before it has waited for its own inputs, so the routing is there by then.
  down.routed_early = up.outputs > 0;

  al::Grid grid{1, experts::kThreads};
  grid.early_start = true;
  al_status status = AL_OK;
  if (routed) status = al::launch(experts_route, grid, stream, {choices, groups, slots, batch_slots, batches});
  if (!status) status = launch(up, first, scratch, stream);
  if (status) return status;

  // If a block's waves can divide a token's choices, the down product adds them up too, which saves a launch.
  const int choices_log2 = floor_log2(2 * choices.top_k - 1);
  const bool may_add = !routed && second.built && second.built->for_case == kPlain && !down.order;
  const Choice adding = may_add ? first_row(kChoices, tokens, down.outputs, down.k) : Choice{};
  const bool adds = adding.built && 1 << choices_log2 <= adding.built->tile.most_waves();
  if (adds) {
    down.choice_weights = layer.sum.weights, down.choices_log2 = choices_log2;
    down.out = layer.sum.out, down.batches = tokens;
  }
  status = launch(down, adds ? adding : second, scratch, stream);
  return status || adds ? status : experts::combine(layer.sum, tokens, stream);
}

}  // namespace

al_status al_linear(int64_t tokens, int64_t outputs, int64_t k, void* out, const int64_t* out_strides,
                    int out_is_float32, const void* x, const void* x_scale, const int64_t* x_layout, const void* weight,
                    const void* weight_scale, const int64_t* weight_layout, const int32_t* order, const void* bias,
                    const int64_t* bias_strides, int bias_is_float32, const void* gate, int64_t gate_stride,
                    int gate_is_float32, int silu, void* workspace, int64_t workspace_bytes, const int64_t* choice,
                    al_stream stream) {
  if (tokens < 0 || !are_lengths(outputs, k)) return AL_INVALID_ARGUMENT;
  if (tokens == 0 || outputs == 0) return AL_OK;
  Params p = {};
  p.slots = al::min<i64>(tokens, 1 << 15), p.routed_early = true;
  if (!read_linear(p, outputs, k, out, out_strides, out_is_float32, x, x_scale, x_layout, weight, weight_scale,
                   weight_layout, order, bias, bias_strides, bias_is_float32, gate, gate_stride, gate_is_float32,
                   silu)) {
    return AL_INVALID_ARGUMENT;
  }

  const Choice chosen = choose(p, tokens, outputs, holds(workspace, workspace_bytes, 2 * tokens * k), choice);
  if (choice && !chosen.built) return AL_INVALID_ARGUMENT;
  p.batch_slots = chosen.batch_slots();
  const al::Grid block = shape_blocks(p, chosen);
  const i64 threads = al::ceil_div(outputs, p.block_rows) * block.threads_x * block.threads_y;
  const i64 most = al::min<i64>(p.slots, al::max<i64>(al::kMaxGridThreads / threads, 1) * p.batch_slots);
  for (i64 first = 0; first < tokens; first += most) {
    Params part = p;
    keep_tokens(part, first, al::min(tokens - first, most));
    part.batches = al::ceil_div(part.slots, p.batch_slots);
    if (const al_status status = launch(part, chosen, static_cast<T*>(workspace), stream)) return status;
  }
  return AL_OK;
}

al_status al_moe(int64_t tokens, int64_t hidden, int64_t inner, int64_t experts, int64_t top_k, void* out,
                 const int64_t* out_strides, const void* x, const int64_t* x_layout, const void* gate_up,
                 const void* gate_up_scale, const int64_t* gate_up_layout, const int32_t* gate_up_order,
                 const void* down, const void* down_scale, const int64_t* down_layout, const int32_t* down_order,
                 const void* ids, const int64_t* ids_strides, int ids_are_int64, const void* weights,
                 const int64_t* weights_strides, int weights_are_float32, int activation, float limit, void* workspace,
                 int64_t workspace_bytes, al_stream stream) {
  return run_layer(run_experts, AL_MOE_MOST_SLOTS, tokens, hidden, inner, experts, top_k, out, out_strides, x, x_layout,
                   gate_up, gate_up_scale, gate_up_layout, gate_up_order, down, down_scale, down_layout, down_order,
                   ids, ids_strides, ids_are_int64, weights, weights_strides, weights_are_float32, activation, limit,
                   workspace, workspace_bytes, stream);
}
