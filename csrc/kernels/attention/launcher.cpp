// The C ABI: checks its arguments, and chooses a kernel.
#include <aiter_lite/attention.h>

#include "splitting.h"

namespace {

using namespace attention;

constexpr i64 kMost = 1 << 30;

bool read_cache(Cache& cache, const void* keys, const void* values, const void* key_scales, const void* value_scales,
                const i64* layout) {
  const auto plane = [&](const void* data, int at) {
    return Plane{static_cast<u8*>(const_cast<void*>(data)), layout[at], layout[at + 1], layout[at + 2], layout[at + 3]};
  };
  const i64 blocks = layout[AL_CACHE_BLOCKS], size = layout[AL_CACHE_BLOCK_SIZE], heads = layout[AL_CACHE_HEADS];
  const i64 shift = kFormat == kInt8Groups ? layout[AL_CACHE_GROUP_SHIFT] : kFormat == kInt4 ? 5 : 8;
  if (!(keys && values && (kFormat == kDense || (key_scales && value_scales)) && size > 0 && size <= kMost &&
        blocks > 0 && blocks <= 2 * kMost / size && heads > 0 && heads <= 1 << 16 && shift >= 5 && shift <= 8 &&
        (!kGroups || D % (1 << shift) == 0))) {
    return false;
  }
  cache = {{plane(keys, AL_CACHE_KEY_STRIDES), plane(values, AL_CACHE_VALUE_STRIDES)},
           {plane(key_scales, AL_CACHE_KEY_SCALE_STRIDES), plane(value_scales, AL_CACHE_VALUE_SCALE_STRIDES)},
           int(blocks),
           int(size),
           int(heads),
           int(shift),
           al::Divisor::of(size),
           al::Divisor::of(heads)};
  return true;
}

template <class Element, class Given>
Heads<Element> heads_of(Given* data, const i64* strides) {
  return {static_cast<Element*>(data), strides[0], strides[1], strides[2]};
}

template <class Element>
al_status transfer(al::Kernel<TransferParams<Element>>& kernel, TransferParams<Element> p, int lane_channels,
                   i64 tokens, al_stream stream) {
  if (tokens < 0 || (tokens && !(p.sides[0].data && p.sides[1].data && p.slots.data))) return AL_INVALID_ARGUMENT;
  const i64 most = (1 << 24) / p.cache.heads;
  for (i64 first = 0; first < tokens; first += most) {
    p.rows = al::min(tokens - first, most) * p.cache.heads;
    al::Grid grid{al::ceil_div(p.rows, kTransferThreads / row_lanes(lane_channels)), kTransferThreads};
    grid.early_start = true, grid.bytes = i64(p.rows) * D * 16;
    if (const al_status status = al::launch(kernel, grid, stream, p)) return status;
    for (auto& side : p.sides) side.data += most * side.token;
    p.slots.data = static_cast<const char*>(p.slots.data) + most * p.slots.step * (p.slots.wide ? 8 : 4);
  }
  return AL_OK;
}

// Whether rows are contiguous and aligned, strides fit in 32 bits, and blocks hold whole sixteens of slots.
bool is_plain(const Cache& cache) {
  const auto reaches = [&](const Plane& plane) {
    return plane.slot >= 0 && plane.slot < 4 * kMost / cache.block_size && plane.block >= 0 && plane.block < 4 * kMost;
  };
  for (int side = 0; side < 2; ++side) {
    const Plane &codes = cache.codes[side], &scales = cache.scales[side];
    if (codes.item != sizeof(Code) ||
        (reinterpret_cast<al::u64>(codes.data) | codes.block | codes.slot | codes.head) % kAlignment ||
        (kFormat == kInt8 && codes.block % 16) || (kGroups && scales.block % 4) || !reaches(codes) ||
        !reaches(scales) || (kGroups && scales.item != 2 && D >> cache.group_shift > 1)) {
      return false;
    }
  }
  return cache.block_size % 16 == 0;
}

Kind kind_for(const Params& p) {
  if (al::kGpu && !is_plain(p.cache)) return kStrided;
  if (i64(p.tokens) * p.group <= i64(p.batch) * 2 * wave_rows(kNarrow)) return kNarrow;
  const auto& q = p.query;
  const bool in_vectors = q.channel == 1 && (q.token | q.head) % 8 == 0 && al::is_aligned(q.data);
  return kHasWarpgroups && in_vectors && p.scale > 1e-20f ? kWarpgroups : kHasWide ? kWide : kNarrow;
}

}  // namespace

al_status al_cache_write(void* keys, void* values, void* key_scales, void* value_scales, const int64_t* layout,
                         int64_t tokens, const void* key, const int64_t* key_strides, const void* value,
                         const int64_t* value_strides, const void* slots, int64_t slots_stride, int slots_are_int64,
                         al_stream stream) {
  TransferParams<const T> p{{},
                            {heads_of<const T>(key, key_strides), heads_of<const T>(value, value_strides)},
                            {slots, slots_stride, bool(slots_are_int64)},
                            0};
  if (!read_cache(p.cache, keys, values, key_scales, value_scales, layout)) return AL_INVALID_ARGUMENT;
  return transfer(attention_write, p, kWriteChannels, tokens, stream);
}

al_status al_cache_read(const void* keys, const void* values, const void* key_scales, const void* value_scales,
                        const int64_t* layout, int64_t tokens, float* read_key, const int64_t* key_strides,
                        float* read_value, const int64_t* value_strides, const void* slots, int64_t slots_stride,
                        int slots_are_int64, al_stream stream) {
  TransferParams<float> p{{},
                          {heads_of<float>(read_key, key_strides), heads_of<float>(read_value, value_strides)},
                          {slots, slots_stride, bool(slots_are_int64)},
                          0};
  if (!read_cache(p.cache, keys, values, key_scales, value_scales, layout)) return AL_INVALID_ARGUMENT;
  return transfer(attention_read, p, kReadChannels, tokens, stream);
}

al_status al_paged_attention(const void* keys, const void* values, const void* key_scales, const void* value_scales,
                             const int64_t* layout, int64_t tokens, int64_t heads, void* out,
                             const int64_t* out_strides, float* lse, const void* query, const int64_t* query_strides,
                             int64_t batch, int64_t table_width, const void* table, const void* lengths,
                             const void* query_start, const int64_t* integers, float scale, int64_t window,
                             float softcap, void* workspace, int64_t workspace_bytes, al_stream stream) {
  Params p = {};
  if (!read_cache(p.cache, keys, values, key_scales, value_scales, layout) || tokens < 0 || heads < 0 ||
      heads % p.cache.heads || batch < 0 || batch > kMost || table_width < 0 || window < 0 || !(softcap >= 0) ||
      (!query_start && batch != tokens)) {
    return AL_INVALID_ARGUMENT;
  }
  if (tokens == 0 || heads == 0) return AL_OK;
  if (tokens > kMost / heads || !out || !query || (batch && (!lengths || (table_width && !table))))
    return AL_INVALID_ARGUMENT;
  const auto indices = [&](const void* data, int at) { return Integers{data, integers[at], bool(integers[at + 2])}; };
  p.query = heads_of<const T>(query, query_strides), p.out = heads_of<T>(out, out_strides), p.lse = lse;
  const int entry_words = integers[2] ? 2 : 1;
  p.table = {static_cast<const u32*>(table), integers[0] * entry_words, integers[1] * entry_words};
  p.lengths = indices(lengths, 3), p.starts = indices(query_start, 6);
  p.tokens = tokens, p.batch = batch, p.group = heads / p.cache.heads, p.by_group = al::Divisor::of(p.group);
  p.longest = al::min(al::min(table_width, kMost) * p.cache.block_size, kMost),
  p.window = window ? al::min(window, kMost) : kMost;
  p.scale = scale, p.softcap = softcap < 1e30f ? softcap : 0, p.partials = static_cast<float*>(workspace);

  const i64 rows = tokens * p.group;
  const Kind kind = kind_for(p);
  const int most_rows = block_rows(kind);
  const i64 least_items = al::max(batch * al::ceil_div(p.group, most_rows), al::ceil_div(rows, most_rows));
  p.items = query_start ? rows / most_rows + batch + 2 : least_items;
  int units;
  if (const al_status status = al::compute_units(&units)) return status;
  const i64 room = workspace && al::is_aligned(workspace) ? workspace_bytes / (heads * kPartial * 4) : 0;
  const int places = units * resident(kind),
            usual_splits = choose_splits(p, least_items * p.cache.heads, places, room / tokens);
  p.splits = usual_splits, p.owners = tokens;
  add_spares(p, most_rows, places, room);

  // A block that takes several works loads for the next while it ends the last, but enough must be left to even out.
  const i64 works = (i64(p.items) * p.splits + p.spares) * p.cache.heads;
  p.block_works = 1;
  while (kind == kWarpgroups && p.cache.heads % (2 * p.block_works) == 0 && p.block_works < kMostBlockWorks &&
         least_items * p.cache.heads >= 6 * i64(places) * p.block_works) {
    p.block_works *= 2;
  }
  al::Grid grid{works / p.block_works, block_threads(kind), slices(kind)};
  grid.early_start = true, grid.bytes = al::min(double(tokens) * heads * al::min(p.longest, p.window) * D, 1e18);
  al::Kernel<Params>* kernel = &attention_narrow;
  if constexpr (al::kGpu) kernel = kind == kStrided ? &attention_strided : kernel;
  if constexpr (kHasWide) kernel = kind == kWide ? &attention_wide : kernel;
  if constexpr (kHasWarpgroups) kernel = kind == kWarpgroups ? &attention_warpgroups : kernel;
  const al_status status = al::launch(*kernel, grid, stream, p);
  return status || p.splits + p.spares == 1 ? status : merge(p, usual_splits, units, stream);
}
