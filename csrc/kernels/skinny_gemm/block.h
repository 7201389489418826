// What every skinny_gemm kernel does around its inner loop: finding its work, and writing its results.
#pragma once

#include "../products/epilogue.h"
#include "../products/operands.h"
#include "params.h"

namespace skinny {

// The rows and the batch of slots of this block.
class Block {
 public:
  // With a `choice`, its expert is that of one of a token's choices.
  AL_DEVICE explicit Block(const Params& p, int choice = -1) : p_(p) {
    const u32 slow = u32(al::block_x()) / p.fast_blocks, fast = al::block_x() - slow * p.fast_blocks;
    batch_ = p.rows_first ? slow : fast, first_row_ = (p.rows_first ? fast : slow) * p.block_rows;
    if (p.groups) {
      expert = p.groups[batch_].expert, count = p.groups[batch_].count;
    } else if (choice >= 0) {
      expert = choice < p.choices.top_k ? experts::expert_of(p.choices, batch_, choice) : -1, count = 1;
    } else {
      expert = p.choices.ids.data ? experts::expert_of(p.choices, batch_) : 0;
      count = al::min(p.slots - batch_ * p.batch_slots, p.batch_slots);
    }
  }

  int expert;  // -1 if there is nothing to do
  int count;   // of slots

  // Past the end of the batch or of the rows, these repeat the last, so that loads need no branch.
  AL_DEVICE int slot(int i) const {
    return p_.groups ? p_.groups[batch_].slots[i] : batch_ * p_.batch_slots + al::min(i, count - 1);
  }
  AL_DEVICE int input_row(int i) const { return p_.slots_per_input > 1 ? slot(i) / p_.slots_per_input : slot(i); }

  // What the products of a choice are multiplied by.
  AL_DEVICE float factor(int choice) const {
    return choice >= 0 && expert >= 0 ? products::read<T>(p_.choice_weights, batch_, choice) : 1.0f;
  }

  // A gate's row and its up's are neighbours in the block.
  AL_DEVICE int weight_row(int r) const {
    const int row = al::min(first_row_ + r, p_.outputs - 1);
    return p_.gated ? (row >> 1) + (row & 1) * (p_.outputs >> 1) : row;
  }
  AL_DEVICE int rows() const { return al::min(p_.outputs - first_row_, p_.block_rows); }

  AL_DEVICE const WeightElement* weights(int row) const { return products::weight_row(p_, expert, row); }
  AL_DEVICE const u32* scales(int row) const { return weight_scales(p_, expert, row); }

  // Writes the result of slot i and row r, which is even if the product is gated. sum(i, r) is the product.
  template <class Sum>
  AL_DEVICE void finish(int i, int r, Sum sum) const {
    using Single = al::Vec<float, 1>;
    Single value{sum(i, r)};
    if (p_.gated) value = experts::swiglu(value, Single{sum(i, r + 1)}, p_.activation);
    write_results(p_, slot(i), (first_row_ + r) >> p_.gated, 1, value);
  }

  // The same for the rows from r on, of a product that is not gated.
  template <class Floats>
  AL_DEVICE void finish_rows(int i, int r, Floats sums) const {
    write_results(p_, slot(i), first_row_ + r, rows() - r, sums);
  }

 private:
  const Params& p_;
  int batch_, first_row_;
};

}  // namespace skinny
