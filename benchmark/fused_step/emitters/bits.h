// The inputs of a layer that are not zero, in a row of BYTES bytes of bits and then FLOATS floats.

template <int SIZE>
static inline void add_scaled(float* __restrict total, float scale, const float* __restrict values) {
#pragma omp simd simdlen(16)
  for (int i = 0; i < SIZE; i++) total[i] += scale * values[i];
}

// Calls visit(value, line, input) for each cell of the layer's matrix that holds a set bit or a float.
template <class Visit>
static inline void each_input(void* const* buffers, long row, Visit visit) {
  const char* bytes = (const char*)buffers[2] + row * BYTES;
  const float* floats = (const float*)buffers[3] + row * FLOATS;
  const char* is_used = (const char*)buffers[4];
  const int* starts = (const int*)buffers[5];  // of each place's cells
  const int* cells = (const int*)buffers[6];
  const auto visit_place = [&](long place, float value) {
    for (long cell = starts[place]; cell < starts[place + 1]; cell++) visit(value, cells[2 * cell], cells[2 * cell + 1]);
  };
  const auto visit_word = [&](long first, long size) {
    unsigned long long word = 0, used = 0;
    __builtin_memcpy(&word, bytes + first, size);
    __builtin_memcpy(&used, is_used + first, size);
    // A word's first byte is its lowest, and a byte's first bit is its highest.
    for (word &= used; word; word &= word - 1) visit_place(8 * first + (__builtin_ctzll(word) ^ 7), 1);
  };
  for (long first = 0; first + 8 <= BYTES; first += 8) visit_word(first, 8);
  visit_word(BYTES / 8 * 8, BYTES % 8);
  for (long number = 0; number < FLOATS; number++) visit_place(8 * BYTES + number, floats[number]);
}
