// Vectors of the machine's width, as g++ and clang both have them. A mask is an I whose lanes are 0 or -1.

#if defined(__AVX512F__)
#define WIDTH 16
#elif defined(__AVX2__)
#define WIDTH 8
#else
#define WIDTH 4
#endif

typedef float F __attribute__((vector_size(4 * WIDTH)));
typedef int I __attribute__((vector_size(4 * WIDTH)));
typedef unsigned U __attribute__((vector_size(4 * WIDTH)));

#define EACH_LANE(l) UNROLL for (int l = 0; l < WIDTH; l++)

INLINE bool any(I mask) {
  typedef unsigned long long Halves __attribute__((vector_size(4 * WIDTH)));
  unsigned long long all = 0;
  UNROLL for (int k = 0; k < WIDTH / 2; k++) all |= ((Halves)mask)[k];
  return all;
}

INLINE F min_(F a, F b) { return (F)((I)(a < b ? a : b) | (I)(b < a ? b : a)); }

INLINE F max_(F a, F b) {
  const U one = (U)(a > b ? a : b);
  const U other = (U)(b > a ? b : a);
  return (F)((one | other) ^ ((one ^ other) & 0x80000000u));
}

// Each lane reads or writes a cell of its own, in an array of vectors or in a table.
template <class V> OUTLINE V gather(const V* cells, I address) {
  V x;
  EACH_LANE(l) x[l] = cells[address[l]][l];
  return x;
}

template <class V> OUTLINE void scatter(V* cells, I address, V x) {
  EACH_LANE(l) ((int*)(cells + address[l]))[l] = ((I)x)[l];
}

OUTLINE U lookup(const unsigned* table, I address) {
  U x;
  EACH_LANE(l) x[l] = table[address[l]];
  return x;
}
