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

// ALL(f, d) is the list of f(d, lane).
#define FOUR(f, d, j) f(d, j), f(d, j + 1), f(d, j + 2), f(d, j + 3)
#if WIDTH == 16
#define ALL(f, d) FOUR(f, d, 0), FOUR(f, d, 4), FOUR(f, d, 8), FOUR(f, d, 12)
#elif WIDTH == 8
#define ALL(f, d) FOUR(f, d, 0), FOUR(f, d, 4)
#else
#define ALL(f, d) FOUR(f, d, 0)
#endif

INLINE bool any(I mask) {
#if WIDTH == 8
  return __builtin_ia32_movmskps256((F)mask);
#endif
  typedef unsigned long long Halves __attribute__((vector_size(4 * WIDTH)));
  unsigned long long all = 0;
  UNROLL for (int k = 0; k < WIDTH / 2; k++) all |= ((Halves)mask)[k];
  return all;
}

INLINE F neg_(F x) { return (F)((U)x ^ 0x80000000u); }
INLINE F min_(F a, F b) { return (F)((I)(a < b ? a : b) | (I)(b < a ? b : a)); }

INLINE F max_(F a, F b) {
  const U one = (U)(a > b ? a : b);
  const U other = (U)(b > a ? b : a);
  return (F)((one | other) ^ ((one ^ other) & 0x80000000u));
}

// Each lane reads or writes a cell of its own, in an array of vectors or in a table.
#define CELL_OF(cells, l) (cells)[address[l] * WIDTH + (l)]
#define ENTRY_OF(table, l) (table)[address[l]]

template <class V> OUTLINE V gather(const V* cells, I address) {
  return (V)I{ALL(CELL_OF, (int*)cells)};
}

template <class V> OUTLINE void scatter(V* cells, I address, V x) {
  EACH_LANE(l) CELL_OF((int*)cells, l) = ((I)x)[l];
}

OUTLINE U lookup(const unsigned* table, I address) { return U{ALL(ENTRY_OF, table)}; }
