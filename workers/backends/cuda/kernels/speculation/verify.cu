// The two ends of a step that speculates. Both are a few words of work for each entry, so a thread takes a whole row or
// entry. The grids cover all slots.
#include "sampling/draw.cuh"
#include "speculation/positions.cuh"
#include "speculation/round.cuh"

// The host plans a step before it knows how the last one ended. This gives the rows that draw their true ids and
// positions. Thread j of an entry has its jth such row.
extern "C" __global__ void resolve(Positions positions, Entry* entries, SampledRow* sampled_rows, const Counts* counts,
                                   const Verification* verifications, const int* last_sampled, const Round* rounds) {
  const int thread = blockIdx.x * blockDim.x + threadIdx.x;
  const int index = thread / (1 + MAX_GUESSES), j = thread % (1 + MAX_GUESSES);
  if (index >= counts->entries) return;
  const Verification verification = verifications[index];
  if (j > verification.num_guesses) return;
  const int row = verification.first_drawing_row(entries[index]) + j;
  const Token token = positions.tokens[row];
  const Round& round = rounds[token.slot];
  const int id = token.id != IN_FLIGHT ? token.id : j ? round.guesses[j - 1] : last_sampled[token.slot];
  const int by = verification.slack ? round.position + j - token.position : 0;
  positions.move(row, id, by);
  if (j == 0) entries[index].start += by;
  if (verification.first_draw >= 0) sampled_rows[verification.first_draw + j].position += by;
}
EXPORT(resolve, 128, 0)

struct StopIds {
  int ids[MAX_STOP_IDS];

  __device__ bool has(int token) const {
    bool is_found = false;
    for (const int id : ids) is_found |= id == token;
    return is_found;
  }
};

// A guess holds if the row before drew it, all earlier ones hold, and it does not end the request. The draws up to the
// last such guess's own become the slot's tokens.
extern "C" __global__ void accept(Round* rounds, int* last_sampled, u32* penalty_state, Drafting* drafting,
                                  const Counts* counts, const DraftCounts* draft_counts, const Entry* entries,
                                  const Verification* verifications, const Token* tokens, const int* sampled_ids,
                                  const Sampling* samplings, const StopIds* stop_ids) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= counts->entries || verifications[index].first_draw < 0) return;
  const Entry entry = entries[index];
  const Verification verification = verifications[index];
  const int first_row = verification.first_drawing_row(entry);
  const int* draws = sampled_ids + verification.first_draw;
  int accepted = 0;
  for (; accepted < verification.num_guesses; accepted++) {
    const int guess = tokens[first_row + accepted + 1].id;
    if (guess != draws[accepted] || stop_ids[entry.slot].has(guess)) break;
  }

  // The sampler has counted the one draw of an entry without guesses.
  u32* penalties = verification.num_guesses ? samplings[entry.slot].penalties_in(penalty_state) : nullptr;
  for (int j = 0; penalties && j <= accepted; j++)
    if (draws[j] >= 0) penalties[draws[j]] = counted(penalties[draws[j]]);

  Round& round = rounds[entry.slot];
  last_sampled[entry.slot] = draws[accepted];
  round.position = tokens[first_row + accepted].position + 1;
  round.num_accepted = accepted;
  round.num_found = draft_counts->guesses;
  if (verification.drafting >= 0) drafting[verification.drafting] = {entry.slot, first_row + accepted, round.position};
}
EXPORT(accept, 128, 0)
