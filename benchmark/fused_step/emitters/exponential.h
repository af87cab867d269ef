// exp and log with the polynomials that XLA uses on a CPU (Moshier's, from Cephes), in its order, so that the last bit
// is XLA's too: int(log2(8)) turns on it. T is a float or a vector of them, and Whole its integers.

template <class T> INLINE T clamped(T x, float low, float high) {  // NaN stays
  x = x < low ? low - T{} : x;
  return x > high ? high - T{} : x;
}

template <class T, class Whole> INLINE T exponential(T x) {
  x = clamped(x, -87.8f, 88.8f);
  const T halves = x * 1.44269504f + 0.5f;
  const T nearest = halves + 0x1.8p23f - 0x1.8p23f;
  const T whole = nearest > halves ? nearest - 1.0f : nearest;
  const T doublings = whole > 127.0f ? whole - 1.0f : whole;  // a constant here would be folded with other rounding
  const T r = x - doublings * 0.693359375f - doublings * -2.12194440e-4f;
  T series = r * 1.9875691500e-4f + 1.3981999507e-3f;
  series = series * r + 8.3334519073e-3f;
  series = series * r + 4.1665795894e-2f;
  series = series * r + 1.6666665459e-1f;
  series = series * r + 0.5f;
  const T scale = bits<T>(bits<Whole>(doublings + (0x1.8p23f + 127)) << 23);
  return (series * (r * r) + r + 1.0f) * scale;
}

template <class T, class Whole> INLINE T logarithm(T x) {
  const Whole word = bits<Whole>(x < 0x1p-126f ? 0x1p-126f - T{} : x);
  const T factor = bits<T>((word & 0x007fffff) | 0x3f000000);  // from 1/2 to 1
  const T exponent = bits<T>((word >> 23) | 0x4b000000) - (0x1p23f + 126);
  const T doublings = factor < 0.707106781f ? exponent - 1.0f : exponent;
  const T r = factor - 1.0f + (factor < 0.707106781f ? factor : T{});
  const T square = r * r;
  const T cube = square * r;
  const T high = (r * 7.0376836292e-2f - 1.1514610310e-1f) * r + 1.1676998740e-1f;
  const T middle = (r * -1.2420140846e-1f + 1.4249322787e-1f) * r - 1.6668057665e-1f;
  const T low = (r * 2.0000714765e-1f - 2.4999993993e-1f) * r + 3.3333331174e-1f;
  const T correction = doublings * -2.12194440e-4f + 0.0f;  // the sum makes the compiler round this product
  const T rest = ((high * cube + middle) * cube + low) * cube + correction;
  const T result = r - 0.5f * square + rest + doublings * 0.693359375f;
  const T at_ends = x == 0.0f ? -INFINITY - T{} : x > 0.0f ? x : NAN - T{};
  return (x > 0.0f) & (x < INFINITY) ? result : at_ends;
}

// Near 0, the logarithm of the rounded sum is corrected for that rounding.
template <class T, class Whole> INLINE T logarithm_of_one_plus(T x) {
  const T sum = 1.0f + x;
  const T plain = logarithm<T, Whole>(sum);
  return sum == 1.0f ? x : x * x < 0.171572875f ? plain * (x / (sum - 1.0f)) : plain;
}

#define EXPONENTIALS(T, Whole)                                \
  OUTLINE T exp_(T x) { return exponential<T, Whole>(x); }    \
  OUTLINE T log_(T x) { return logarithm<T, Whole>(x); }      \
  OUTLINE T log1p_(T x) { return logarithm_of_one_plus<T, Whole>(x); }

EXPONENTIALS(float, int)
