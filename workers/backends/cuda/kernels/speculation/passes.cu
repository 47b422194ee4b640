// The two ends of a pass of a network that drafts. A block takes one drafting entry.
//
// All passes of a step share one record, whose ids are IN_FLIGHT and whose positions are bounds until the first pass.
// From then on a row's position tells which pass it is in, so one graph serves every pass.
// The mixers read positions ahead of their wait. That is safe because every network embeds its ids before any mixer, and
// neither that kernel nor these two is launched with PDL.
//
// If the compiler defines IS_HEAD as 1, an entry has one row: the newest token, at the position before its own. Otherwise it
// has two: the token before the newest, which the draft model may not have read, and the newest.
#include "sampling/draw.cuh"
#include "speculation/positions.cuh"
#include "speculation/round.cuh"

constexpr int ROWS = IS_HEAD ? 1 : 2, BEGIN_THREADS = 256;

// What the model's own step has left.
struct Verified {
  const Drafting* drafting;
  const Token* tokens;
  const int* last_sampled;
  Round* rounds;
};

// These are [rows, width]. A draft model has none, and a width of 0.
struct Features {
  Element* input;
  const Element* of_step;
  const Element* of_last_pass;
  int width;
};

struct Samplings {
  const Sampling* of_slots;
  const u32* penalty_state;  // Null if the columns of the logits are not the model's ids.
  int penalty_width;
};

// The position of an entry's last row in the first pass.
__device__ inline int first_position(const Drafting& entry) { return entry.position - IS_HEAD; }

extern "C" __global__ void __launch_bounds__(BEGIN_THREADS)
begin_pass(Positions positions, const Counts* counts, Verified step, Features features) {
  if (blockIdx.x >= counts->entries) return;
  const Drafting entry = step.drafting[blockIdx.x];
  const int row = ROWS * blockIdx.x + ROWS - 1;
  const Token last = positions.tokens[row];
  const bool is_first = last.id == IN_FLIGHT;
  __syncthreads();
  if (threadIdx.x == 0) {
    const int offset = last.position - first_position(entry), by = is_first ? -offset : 1;
    positions.move(row, is_first ? step.last_sampled[entry.slot] : step.rounds[entry.slot].guesses[offset], by);
    if (!IS_HEAD) positions.move(row - 1, is_first ? step.tokens[entry.row].id : last.id, by);
  }
  const Element* from = is_first ? features.of_step + u64(entry.row) * features.width
                                 : features.of_last_pass + u64(row) * features.width;
  for (int i = threadIdx.x * VECTOR; i < features.width; i += BEGIN_THREADS * VECTOR)
    store(features.input + u64(row) * features.width + i, load(from + i));
}
EXPORT(begin_pass, BEGIN_THREADS, 0)

// It draws as the model will, with the same noise, so that the two agree wherever their logits are close. `token_ids` has the
// model's id for each column of the logits, or is null. Logits that are not finite give some column all the same.
extern "C" __global__ void __launch_bounds__(THREADS)
draw_guess(const Element* logits, const int* token_ids, const Counts* counts, const Token* tokens, Verified step,
           Samplings samplings) {
  if (blockIdx.x >= counts->entries) return;
  const Drafting entry = step.drafting[blockIdx.x];
  const int pass = tokens[ROWS * blockIdx.x + ROWS - 1].position - first_position(entry);
  const Sampling sampling = samplings.of_slots[entry.slot];
  const u32* penalties = sampling.penalty_row && samplings.penalty_state
                             ? samplings.penalty_state + u64(sampling.penalty_row - 1) * samplings.penalty_width
                             : nullptr;
  const Row row{Logits(logits, gridDim.x, blockIdx.x), penalties, nullptr, sampling};
  const auto id_of = [&](int column) { return token_ids ? token_ids[column] : column; };

  Best best;
  row.scan([&](int column, float score) { best.offer(column, score); });
  best.join_block();
  const int column = sampling.temperature > 0 ? draw({row, best.score}, entry.position + 1 + pass, id_of) : best.id;
  if (threadIdx.x == 0) step.rounds[entry.slot].guesses[pass] = id_of(column);
}
EXPORT(draw_guess, THREADS, 0)
