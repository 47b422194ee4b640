// What the kernels of speculation share. The compiler defines MAX_GUESSES.
#pragma once
#include "common/common.cuh"

// What a slot's last speculating step left. The host fetches it with the step's draws.
struct Round {
  int position;  // That of the slot's newest token, which is where its next entry starts.
  int num_accepted;
  int num_found;  // The guesses after this many are padding.
  int guesses[MAX_GUESSES];
};

// There is one for each entry of a step. An entry's guesses are its last rows.
struct Verification {
  int num_guesses;
  int slack;       // If it is not 0, the entry's start is only a bound until the step has been resolved.
  int first_draw;  // Negative if the entry does not sample.
  int drafting;    // Its place in the list of those that draft. Negative if it does not.

  // The row that makes the entry's first draw. The guesses follow it.
  __device__ int first_drawing_row(const Entry& entry) const { return entry.first_row + entry.length - 1 - num_guesses; }
};

struct DraftCounts {
  int entries, guesses;
};

// An entry that drafts. Its guess j is the token at position + 1 + j.
struct Drafting {
  int slot;
  int row;       // The step's last row that holds. It drew the slot's newest token.
  int position;  // That token's.
};
