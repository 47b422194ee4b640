// A state learns how many of its guesses were accepted only from where its slot's next entry starts.
#pragma once

// `start` is that entry's true start, and the state holds up to `held_until`. The result is bounded, because the made-up
// steps that a rank times at start may find anything in a state. The compiler defines MAX_GUESSES.
__device__ inline int num_accepted(float held_until, int start) {
  return fminf(fmaxf(start - held_until, 0), min(start, MAX_GUESSES));
}
