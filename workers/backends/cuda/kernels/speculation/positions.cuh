// Every place in a step's record that holds a row's id or position, so that a kernel can change them together.
#pragma once
#include "common/common.cuh"

constexpr int MAX_POSITION_LISTS = 8;

struct Positions {
  Token* tokens;
  Token* own_tokens;      // Null without data-parallel attention,
  const int* own_places;  // and so is this. It is negative for the rows of other ranks.
  int* lists[MAX_POSITION_LISTS];  // [attention's rows][width]. An unused list has a width of 0.
  int widths[MAX_POSITION_LISTS];

  // Gives a row this id, and moves it `by` positions.
  __device__ void move(int row, int id, int by) const {
    Token token = tokens[row];
    token.id = id, token.position += by;
    tokens[row] = token;
    const int own = own_places ? own_places[row] : row;
    if (own < 0) return;
    if (own_tokens) own_tokens[own] = token;
#pragma unroll
    for (int list = 0; list < MAX_POSITION_LISTS; list++)
      for (int i = 0; i < widths[list]; i++) lists[list][own * widths[list] + i] += by;
  }
};
