// What a generated kernel calls, on any target.
// The including text defines LANES, the threads that share one row.

#ifdef __CUDACC__
#define INLINE __device__ __forceinline__
#define OUTLINE __device__ __noinline__
#define TABLE __device__ const
#define UNROLL _Pragma("unroll")
#define exp_ expf  // as XLA's are on a GPU. For a CPU they are in exponential.h
#define log_ logf
#define log1p_ log1pf
#else
#include <math.h>
#define INLINE static inline __attribute__((always_inline))
#define OUTLINE static __attribute__((noinline))
#define TABLE static const
#define UNROLL _Pragma("GCC unroll 20")
#endif

#define FOR_EACH(i, size) for (int i = lane; i < size; i += LANES)

#if LANES == 1
#define SYNC
template <class T> INLINE T from_lane(T x, int) { return x; }
#elif defined(__CUDACC__)
#define SYNC __syncwarp()
template <class T> INLINE T from_lane(T x, int lane) { return __shfl_sync(~0u, x, lane); }
#endif  // otherwise they are warp.h's

template <class To, class From> INLINE To bits(From x) {
  union {
    From from;
    To to;
  } cast = {x};
  return cast.to;
}

template <class T> INLINE T max_(T a, T b) { return a > b ? a : b; }
template <class T> INLINE T min_(T a, T b) { return a < b ? a : b; }

// By its bit, as g++ turns -(a * b + c) into -(a * b) - c, whose zero has the other sign.
INLINE float neg_(float x) { return bits<float>(bits<unsigned>(x) ^ 0x80000000u); }

// NaN wins, and -0 is below 0.
INLINE float min_(float a, float b) { return bits<float>(bits<int>(a < b ? a : b) | bits<int>(b < a ? b : a)); }
INLINE float max_(float a, float b) { return neg_(min_(neg_(a), neg_(b))); }

// In place, and in the order in which XLA adds on a CPU: within blocks of 16, then over the blocks' totals.
// The order decides the rounding, and so which cell a weighted draw picks. The totals are kept after the values.
template <class T> OUTLINE void cumsum(T* x, int size, int lane) {
  int sizes[8];
  int levels = 0;
  while (true) {
    const int blocks = (size + 15) / 16;
    FOR_EACH(block, blocks) {
      T sum = x[16 * block];
      for (int k = 16 * block + 1; k < min_(16 * block + 16, size); k++) x[k] = sum += x[k];
      x[size + block] = sum;
    }
    SYNC;
    if (blocks == 1) break;
    sizes[levels++] = size;
    x += size;
    size = blocks;
  }
  while (levels--) {
    size = sizes[levels];
    x -= size;
    FOR_EACH(k, size - 16) x[k + 16] += x[size + k / 16];
    SYNC;
  }
}

// The memory is the result [rows, columns], and then the factors [terms, rows] and [terms, columns].
// A tile of 4 x 3 sums stays in registers. The last tile along an axis overlaps the one before it.
template <class T> OUTLINE void matmul(T* result, int rows, int columns, int terms, int lane) {
  const T* x = result + rows * columns;
  const T* y = x + terms * rows;
  const int across = (columns + 2) / 3;
  FOR_EACH(tile, (rows + 3) / 4 * across) {
    const int row = min_(tile / across * 4, rows - 4);
    const int column = min_(tile % across * 3, columns - 3);
    T sums[12] = {};
    for (int term = 0; term < terms; term++) {
      UNROLL for (int k = 0; k < 12; k++) sums[k] += x[term * rows + row + k / 3] * y[term * columns + column + k % 3];
    }
    UNROLL for (int k = 0; k < 12; k++) result[(row + k / 3) * columns + column + k % 3] = sums[k];
  }
  SYNC;
}

template <class Word> struct Pair {
  Word first, second;
};

// Threefry-2x32 with 20 rounds (Salmon et al. 2011), of the counter (0, count).
template <class Word> OUTLINE Pair<Word> threefry(Word first, Word second, Word count) {
  const Word words[3] = {first, second, first ^ second ^ 0x1BD11BDAu};
  const int turns[8] = {13, 15, 26, 6, 17, 29, 16, 24};
  Word a = first;
  Word b = second + count;
  UNROLL
  for (unsigned round = 0; round < 20; round++) {
    a += b;
    b = (b << turns[round % 8] | b >> (32 - turns[round % 8])) ^ a;
    if (round % 4 == 3) {
      a += words[(round / 4 + 1) % 3];
      b += words[(round / 4 + 2) % 3] + (round / 4 + 1);
    }
  }
  return {a, b};
}
