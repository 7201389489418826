// Compiled twice: as the kernels, for the target, and as their launchers, for the host.
#include <al/spans.h>

using al::i64;
using T = AL_DTYPE;

struct EmbedParams {
  T* out;
  const T* table;
  const i64* tokens;
  i64 rows, hidden, vocabulary;
};
AL_DECLARE_KERNEL(embed_kernel, EmbedParams, al::kSpanThreads);

struct PickParams {
  i64* tokens;
  const float* logits;
  int vocabulary;
};
constexpr int kPickThreads = al::block_size(1024);
AL_DECLARE_KERNEL(pick_kernel, PickParams, kPickThreads);

#ifdef AL_KERNEL_PASS

AL_KERNEL(embed_kernel, p) {
  al::for_each_span<T>(p.rows, p.hidden, [&](i64 row, auto span) {
    const i64 token = p.tokens[row];
    if (token >= 0 && token < p.vocabulary) span.store(p.out + row * p.hidden, span.load(p.table + token * p.hidden));
  });
}

// A block for each row. fp32 holds a column's number exactly, so a second reduction finds the first of the largest.
AL_KERNEL(pick_kernel, p) {
  AL_SHARED al::ReduceScratch scratch[2];
  const float* row = p.logits + i64(al::block_x()) * p.vocabulary;
  float best = al::Larger::kIdentity;
  int place = 0;
  for (int column = al::thread_x(); column < p.vocabulary; column += kPickThreads) {
    if (row[column] > best) best = row[column], place = column;
  }
  const bool wins = best == al::row_reduce(al::Larger{}, best, kPickThreads, scratch[0]);
  const float first = -al::row_reduce(al::Larger{}, wins ? -place : al::Larger::kIdentity, kPickThreads, scratch[1]);
  if (al::thread_x() == 0) p.tokens[al::block_x()] = first;
}

#else

al_status embed(void* out, const int64_t out_shape[2], const void* table, const int64_t table_shape[2],
                const int64_t* tokens, al_size tokens_size, al_stream stream) {
  if (tokens_size != out_shape[0] || out_shape[1] != table_shape[1]) return AL_INVALID_ARGUMENT;
  const EmbedParams params{static_cast<T*>(out), static_cast<const T*>(table), tokens, tokens_size, table_shape[1],
                           table_shape[0]};
  return al::launch(embed_kernel, al::span_grid<T>(params.rows, params.hidden), stream, params);
}

al_status pick(int64_t* tokens, al_size tokens_size, const float* logits, const int64_t logits_shape[2],
               al_stream stream) {
  if (tokens_size != logits_shape[0] || logits_shape[1] > 1 << 24) return AL_INVALID_ARGUMENT;
  return al::launch(pick_kernel, {tokens_size, kPickThreads}, stream, {tokens, logits, int(logits_shape[1])});
}

#endif
