// left.T @ right as a sum of outer products, which reads both in the order that they are stored.

#if defined(__AVX512F__)
static const int LINE = 16, LINES = 4;
#elif defined(__AVX2__)
static const int LINE = 8, LINES = 2;
#else
static const int LINE = 4, LINES = 2;
#endif
typedef float Line __attribute__((vector_size(4 * LINE), aligned(4)));

static const long CHUNK = 64;  // rows that stay in the first cache
static const int HEIGHT = 6;   // with LINES, the totals that fit in the registers

template <int height, int lines>
OUTLINE void add_block(const float* left, long inputs, const float* right, long columns, long rows, float* result) {
  Line totals[height][lines] = {};
  for (long row = 0; row < rows; row++, left += inputs, right += columns)
    UNROLL for (int i = 0; i < height; i++)
      UNROLL for (int j = 0; j < lines; j++) totals[i][j] += left[i] * ((const Line*)right)[j];
  UNROLL for (int i = 0; i < height; i++)
    UNROLL for (int j = 0; j < lines; j++) ((Line*)(result + i * columns))[j] += totals[i][j];
}

template <int lines>
static void add_strip(
    const float* left, long inputs, const float* right, long columns, long rows, float* result, long height) {
  long i = 0;
  for (; i + HEIGHT <= height; i += HEIGHT)
    add_block<HEIGHT, lines>(left + i, inputs, right, columns, rows, result + i * columns);
  for (; i + 2 <= height; i += 2) add_block<2, lines>(left + i, inputs, right, columns, rows, result + i * columns);
  if (i < height) add_block<1, lines>(left + i, inputs, right, columns, rows, result + i * columns);
}

// The result's rows from `first`, and at most `most` of them.
static void outer_products(
    const int* sizes, const float* left, const float* right, float* result, long first, long most) {
  const long rows = sizes[0], inputs = sizes[1], columns = sizes[2];
  const long height = min_(most, inputs - first);
  result += first * columns;
  __builtin_memset(result, 0, height * columns * sizeof(float));
  for (long row = 0; row < rows; row += CHUNK) {
    const float* some_left = left + row * inputs + first;
    const float* some_right = right + row * columns;
    const long count = min_(CHUNK, rows - row);
    long j = 0;
    for (; j + LINES * LINE <= columns; j += LINES * LINE)
      add_strip<LINES>(some_left, inputs, some_right + j, columns, count, result + j, height);
    for (; j < columns; j += LINE) add_strip<1>(some_left, inputs, some_right + j, columns, count, result + j, height);
  }
}
