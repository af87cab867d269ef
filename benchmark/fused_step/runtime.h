// What a generated kernel calls. Where C leaves a result open, these give XLA's.
// The including text defines LANES, the threads that share one row.

typedef unsigned long long Key;

#ifdef __CUDACC__
#define INLINE __device__ __forceinline__
#define OUTLINE __device__ __noinline__
#define TABLE __device__ const
#else
#include <math.h>
#define INLINE static inline
#define OUTLINE static
#define TABLE static const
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

// ---- Integers ----

template <class T> INLINE bool is_minus_one(T x) { return (T)-1 < 0 && x == (T)-1; }
template <class T> INLINE T div_(T a, T b) { return b == 0 ? (T)-1 : is_minus_one(b) ? (T)-(unsigned)a : (T)(a / b); }
template <class T> INLINE T rem_(T a, T b) { return b == 0 ? a : is_minus_one(b) ? (T)0 : (T)(a % b); }
template <class T> INLINE T abs_(T x) { return x < 0 ? (T)-(unsigned)x : x; }
template <class T> INLINE T sign_(T x) { return (x > 0) - (x < 0); }
template <class T> INLINE T max_(T a, T b) { return a > b ? a : b; }
template <class T> INLINE T min_(T a, T b) { return a < b ? a : b; }

template <class T> INLINE bool too_far(T shift) { return (unsigned)shift >= 8 * sizeof(T); }
template <class T> INLINE unsigned at_top(T x) { return (unsigned)x << (32 - 8 * sizeof(T)); }
template <class T> INLINE T shift_left(T x, T shift) { return too_far(shift) ? 0 : (unsigned)x << shift; }

template <class T> INLINE T shift_right_logical(T x, T shift) {
  return too_far(shift) ? 0 : at_top(x) >> (32 - 8 * sizeof(T) + shift);
}

template <class T> INLINE T shift_right_arithmetic(T x, T shift) {
  return (int)at_top(x) >> (too_far(shift) ? 31 : 32 - 8 * sizeof(T) + shift);
}

// ---- Floats ----

INLINE float div_(float a, float b) { return a / b; }
INLINE float rem_(float a, float b) { return fmodf(a, b); }
INLINE float abs_(float x) { return fabsf(x); }
INLINE float sign_(float x) { return x > 0 ? 1.0f : x < 0 ? -1.0f : x; }
INLINE bool is_finite_(float x) { return fabsf(x) <= 0x1.fffffep127f; }

// NaN wins, and -0 is below 0.
INLINE float max_(float a, float b) { return a == b ? bits<float>(bits<int>(a) & bits<int>(b)) : a > b || a != a ? a : b; }
INLINE float min_(float a, float b) { return a == b ? bits<float>(bits<int>(a) | bits<int>(b)) : a < b || a != a ? a : b; }

template <class T> INLINE T saturate(float x, long long low, long long high) {
  return x != x ? (T)0 : x <= (float)low ? (T)low : x >= (float)high ? (T)high : (T)x;
}

// The nearest float16, as a float.
INLINE float to_half(float x) {
  if (!(fabsf(x) < 65520.0f)) return x * bits<float>(0x7f800000);
  const float spacing = fmaxf(bits<float>(bits<int>(x) & 0x7f800000), 0x1p-14f) * 0x1p-10f;
  return rintf(x / spacing) * spacing;
}

// The polynomials of Giles, "Approximating the erfinv function" (2011), which XLA uses too.
TABLE float erf_inv_terms[2][9] = {
    {2.81022636e-08f, 3.43273939e-07f, -3.5233877e-06f, -4.39150654e-06f, 0.00021858087f, -0.00125372503f,
     -0.00417768164f, 0.246640727f, 1.50140941f},
    {-0.000200214257f, 0.000100950558f, 0.00134934322f, -0.00367342844f, 0.00573950773f, -0.0076224613f,
     0.00943887047f, 1.00167406f, 2.83297682f}};

INLINE float erf_inv_(float x) {
  const float w = -log1pf(-x * x);
  const bool tail = !(w < 5.0f);
  const float t = tail ? sqrtf(w) - 3.0f : w - 2.5f;
  float sum = erf_inv_terms[tail][0];
  for (int k = 1; k < 9; k++) sum = sum * t + erf_inv_terms[tail][k];
  return x * (fabsf(x) == 1.0f ? bits<float>(0x7f800000) : sum);
}

// In place, and in the order in which XLA adds on a CPU: within blocks of 16, then over the blocks' totals.
// The order decides the rounding, and so which cell a weighted draw picks. The totals are kept after the values.
template <class T> INLINE void cumsum(T* x, int size, int lane) {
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

// Threefry-2x32 with 20 rounds (Salmon et al. 2011), of the counter (0, count).
OUTLINE Key threefry(Key key, unsigned count) {
  const unsigned words[3] = {(unsigned)key, (unsigned)(key >> 32), (unsigned)key ^ (unsigned)(key >> 32) ^ 0x1BD11BDA};
  const int turns[8] = {13, 15, 26, 6, 17, 29, 16, 24};
  unsigned a = words[0];
  unsigned b = words[1] + count;
#ifdef __CUDACC__
#pragma unroll
#else
#pragma GCC unroll 20
#endif
  for (int round = 0; round < 20; round++) {
    a += b;
    b = (b << turns[round % 8] | b >> (32 - turns[round % 8])) ^ a;
    if (round % 4 == 3) {
      a += words[(round / 4 + 1) % 3];
      b += words[(round / 4 + 2) % 3] + round / 4 + 1;
    }
  }
  return (Key)b << 32 | a;
}
