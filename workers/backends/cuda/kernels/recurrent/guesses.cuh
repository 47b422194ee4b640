// Guesses may be taken back, so a state takes in only an entry's other tokens. What the guesses would add to it waits at
// its end, and the slot's next entry takes in as many of them as lie before its own start. cpu/guesses.py does the same.
//
// After the deferred tokens, each head has the position up to which the state holds. Then comes a record for each guess:
// the inputs of its convolution, its key, each head's update and each head's decay. The heads of a group share the first
// two, which the last of them to have read the state writes.
//
// The compiler defines MAX_GUESSES. If that is 0, the state ends with its deferred tokens.
#pragma once
#include "common/accepted.cuh"
#include "recurrent/deferred.cuh"

constexpr int HELD_UNTIL_AT = DEFERRED_AT + GROUP_HEADS * DEFERRED_SIZE, GUESSES_AT = HELD_UNTIL_AT + 4 * GROUP_HEADS;
constexpr int UPDATES_AT = CHANNELS + KEY_SIZE, DECAYS_AT = UPDATES_AT + GROUP_HEADS * VALUE_SIZE, GUESS_SIZE = DECAYS_AT + 4 * GROUP_HEADS;
constexpr int STATE_SIZE = MAX_GUESSES ? GUESSES_AT + MAX_GUESSES * GUESS_SIZE : HELD_UNTIL_AT;

// One head's view of the guesses within a state. Single numbers are the first of a vector.
struct StoredGuesses {
  const State& state;
  u32 own_head;

  __device__ StoredGuesses(const State& state, int head) : state(state), own_head(head % GROUP_HEADS) {}

  __device__ float* held_until() const { return state.at<float>(HELD_UNTIL_AT + 4 * opaque(own_head)); }
  __device__ float4* input(int guess, int channel) const { return at(guess, channel); }
  __device__ float4* key(int guess, int column) const { return at(guess, CHANNELS + column); }
  __device__ float4* updates(int guess, int row) const { return at(guess, UPDATES_AT + own_head * VALUE_SIZE + row); }
  __device__ float4* decay(int guess) const { return at(guess, DECAYS_AT + 4 * own_head); }

 private:
  __device__ float4* at(int guess, u32 offset) const { return state.at<float4>(GUESSES_AT + guess * GUESS_SIZE + opaque(offset)); }
};
