// For the target simd: a matrix product, and functions that a compiler can put into vectors.

#if defined(__AVX512F__)
#define WIDEST 16
#elif defined(__AVX2__)
#define WIDEST 8
#else
#define WIDEST 4
#endif

struct Product {
  float* result;   // [rows, columns]
  const float* x;  // whose cells are term_stride apart from term to term, and row_stride from row to row
  const float* y;  // [terms, columns]
  long rows, columns, terms, term_stride, row_stride;
};

// A tile of ROWS rows and two vectors stays in registers. The last tile along an axis overlaps the one before it.
template <int ROWS, int SIZE> OUTLINE void in_tiles(const Product p) {
  typedef float Vector __attribute__((vector_size(4 * SIZE), aligned(4)));
  for (long next_row = 0; next_row < p.rows; next_row += ROWS) {
    const long row = min_(next_row, p.rows - ROWS);
    for (long next_column = 0; next_column < p.columns; next_column += 2 * SIZE) {
      const long column = min_(next_column, p.columns - 2 * SIZE);
      const float* x = p.x + row * p.row_stride;
      const float* y = p.y + column;
      Vector first[ROWS] = {}, second[ROWS] = {};
      for (long term = 0; term < p.terms; term++, x += p.term_stride, y += p.columns) {
        UNROLL for (int k = 0; k < ROWS; k++) {
          first[k] += x[k * p.row_stride] * *(const Vector*)y;
          second[k] += x[k * p.row_stride] * *(const Vector*)(y + SIZE);
        }
      }
      UNROLL for (int k = 0; k < ROWS; k++) {
        *(Vector*)(p.result + (row + k) * p.columns + column) = first[k];
        *(Vector*)(p.result + (row + k) * p.columns + column + SIZE) = second[k];
      }
    }
  }
}

template <int SIZE> INLINE void in_vectors(const Product& p) {
  if constexpr (SIZE > 4) {
    if (p.columns < 2 * SIZE) return in_vectors<SIZE / 2>(p);
  }
  if (p.rows >= 4) return in_tiles<4, SIZE>(p);
  in_tiles<1, SIZE>(p);
}

// There are at least 8 columns.
INLINE void gemm(float* result, const float* x, const float* y, long rows, long columns, long terms, long term_stride,
                 long row_stride, int) {
  in_vectors<WIDEST>({result, x, y, rows, columns, terms, term_stride, row_stride});
}

// The rational function that XLA uses on a CPU, with Eigen's coefficients.
INLINE float inline_tanh(float given) {
  const float x = clamped(given, -7.99881172f, 7.99881172f);
  const float square = x * x;
  float above = square * -2.76076847742355e-16f + 2.00018790482477e-13f;
  above = above * square - 8.60467152213735e-11f;
  above = above * square + 5.12229709037114e-08f;
  above = above * square + 1.48572235717979e-05f;
  above = above * square + 6.37261928875436e-04f;
  above = above * square + 4.89352455891786e-03f;
  float below = square * 1.19825839466702e-06f + 1.18534705686654e-04f;
  below = below * square + 2.26843463243900e-03f;
  below = below * square + 4.89352518554385e-03f;
  const float ratio = x * above / below;
  return fabsf(x) < 0.0004f ? x : ratio;
}

// g++ keeps a loop out of vectors if it has a `?:` whose condition is the same on every trip.
INLINE float blend(bool first, float a, float b) {
  const int mask = -first;
  return bits<float>((bits<int>(a) & mask) | (bits<int>(b) & ~mask));
}

INLINE float inline_exp(float x) { return exponential<float, int>(x); }
INLINE float inline_log(float x) { return logarithm<float, int>(x); }
INLINE float inline_log1p(float x) { return logarithm_of_one_plus<float, int>(x); }
